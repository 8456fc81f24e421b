"""Every example runs as a user would run it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
NEED_THE_HUB = ("from_pretrained", "HuggingFaceTB/")
SLOW = (
    "own_model_gpt2.py",
    "own_proposer.py",
    "prefill_then_decode.py",
    "rollouts.py",
    "rollout_and_scoring.py",
)
EXPECTED_OUTPUT = {
    "async_streams.py": ["second got 16 tokens", "256 of 256 blocks are free"],
    "drafts_and_beams.py": ["the same 32 tokens", "16 of 16 blocks are free"],
    "own_loop.py": ["the same tokens as without a cache"],
    "own_model_gpt2.py": ["the same tokens as transformers' generate"],
    "rollout_and_scoring.py": ["with deterministic=True it is 0.0\n"],
    "own_proposer.py": ["the same 48 tokens, in 13 steps"],
    "toy_loop.py": ["second is done; 64 tokens", "32 of 32 blocks are free"],
}


def examples():
    for path in sorted((ROOT / "examples").glob("*.py")):
        source = path.read_text(encoding="utf-8")
        marks = [pytest.mark.hub] if any(word in source for word in NEED_THE_HUB) else []
        marks += [pytest.mark.slow] if path.name in SLOW else []
        yield pytest.param(path, id=path.name, marks=marks)


@pytest.mark.parametrize("path", list(examples()))
def test_example_runs(path, tmp_path):
    env = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")]))
    result = subprocess.run(
        [sys.executable, path], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-4000:]
    for text in EXPECTED_OUTPUT.get(path.name, []):
        assert text in result.stdout
