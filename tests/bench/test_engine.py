"""The engine benchmark runs, and its page is made from what it records."""

import argparse
import json
from pathlib import Path

import pytest
import torch

from bench.engine import drawn, join, models, ours, report, runs, workloads
from pagedkv.engine.model.checkpoint import Checkpoint
from pagedkv.engine.model.from_transformers import Pretrained
from pagedkv.engine.model_tensors import named_weights

PAGE = Path(__file__).parents[2] / "docs" / "benchmarks.md"


def test_the_batch_case_and_its_floor_are_the_published_ones():
    batch = workloads.batch()
    assert (sum(map(len, batch.prompts)), batch.num_output_tokens) == (142_827, 133_966)
    card = {"read_tb_per_s": 3.18, "matmul_tflop_per_s": 790}
    for name, rate in [("Qwen3-0.6B", 27_300), ("Qwen3-8B", 10_300)]:
        seconds = workloads.floor_seconds(batch, models.CONFIGS[name], card)
        assert batch.num_output_tokens / seconds == pytest.approx(rate, rel=0.01)


def test_every_case_runs_and_fills_the_page(tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "_describe_machine", lambda: None)
    models.write_folder("tiny", tmp_path)
    args = argparse.Namespace(cases=runs.CASES, scale=0.01, options={"device": "cpu"})
    own = {"engine": "pagedkv", "model": "tiny", **runs.run_pagedkv("tiny", tmp_path, args, 0.0)}
    assert own["batch"]["num_cached_tokens"] == 0
    long_prompt = own["32k-prompt"]
    assert long_prompt["tokens_per_s"] * long_prompt["seconds"] == pytest.approx(320)
    twice = {"tokens_per_s": 2 * own["batch"]["tokens_per_s"]}
    peer = {
        "engine": "vllm",
        "model": "tiny",
        "version": "0.26",
        "first_token_s": 9,
        "batch": twice,
    }
    record = {**vars(args), "peer_options": {}, "runs": [own, peer]}
    page = report.fill(PAGE.read_text(encoding="utf-8"), record)
    assert report.MISSING not in page
    for words in (f"0.50{report.TIMES}", "not run", "vLLM is 0.26", "Not the defaults: options"):
        assert words in page
    assert report.fill(page, record) == page
    assert report.fill(page, record | {"runs": []}).count(report.MISSING) == 4


def test_the_route_is_published_beside_our_decoder(tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "_describe_machine", lambda: None)
    models.write_folder("tiny", tmp_path)
    args = argparse.Namespace(cases=["single", "online"], scale=0.01, options={"device": "cpu"})
    results = runs.run_route("tiny", tmp_path, args, 0.0)
    assert "online" not in results
    twice = {"single": {"tokens_per_s": 2 * results["single"]["tokens_per_s"]}}
    both = [
        {"engine": "pagedkv-transformers", "model": "tiny", **results},
        {"engine": "pagedkv", "model": "tiny", **twice},
    ]
    page = PAGE.with_name("models.md").read_text(encoding="utf-8")
    assert f"0.50{report.TIMES}" in report.fill(page, {"runs": both})


def test_each_engines_mode_is_published_beside_its_default():
    rates = {"pagedkv": 200, "pagedkv-deterministic": 190, "vllm": 100, "vllm-invariant": 30}
    both = [{"engine": e, "model": "a", "single": {"tokens_per_s": r}} for e, r in rates.items()]
    page = report.fill(PAGE.with_name("deterministic.md").read_text("utf-8"), {"runs": both})
    assert set(rates) <= set(runs.ENGINES)
    assert "|a,single|190|95%|30|30%|" in page.replace(" ", "")


def test_separate_commands_join():
    def record(engine, mark, **settings):
        return report.DEFAULTS | settings | {"runs": [{"engine": engine, "model": "a", "x": mark}]}

    peer = record("vllm", 2, peer_options={"seed": 1})
    joined = join.join([record("pagedkv", 1, scale=0.5), peer, record("pagedkv", 3)])
    assert [run["x"] for run in joined["runs"]] == [3, 2]
    assert (joined["peer_options"], joined["scale"]) == ({"seed": 1}, 1)
    with pytest.raises(ValueError, match="differ in scale"):
        join.join([record("pagedkv", 1, scale=0.5), peer])


def test_the_peer_gets_the_weights_that_pagedkv_draws(tmp_path):
    sizes = {"num_hidden_layers": 2, "hidden_size": 32, "vocab_size": 64, "num_experts": 8}
    (tmp_path / "config.json").write_text(json.dumps(models.CONFIGS["Qwen3-30B-A3B"] | sizes))
    llm = ours.start(tmp_path, {"device": "cpu", "dtype": "bfloat16", "num_blocks": 4})
    expected = named_weights(llm.llm_engine._runner._model)
    found = dict(drawn.weights(tmp_path, torch.device("cpu")))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "billions"), [("Qwen3.5-9B", 9.4), ("DeepSeek-V2-Lite", 15.7), ("Qwen3-30B-A3B", 30.5)]
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_the_models_have_their_real_sizes(name, billions, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(models.CONFIGS[name]))
    checkpoint = Checkpoint(str(tmp_path), None)
    empty = Pretrained(checkpoint, checkpoint.config(), trust_remote_code=False)._empty
    assert empty.num_parameters() / 1e9 == pytest.approx(billions, abs=0.05)
