"""Every operator is prepared, and then does what a call that decides anew does."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from pagedkv.gpu import launchers, prepared
from pagedkv.gpu.recording import PreparedCall
from tests.gpu import calls, fake_cuda

pytest.importorskip("triton")
pytestmark = pytest.mark.parametrize("launcher", ["triton", "driver"])


@pytest.mark.sm_90
def test_the_driver_gets_the_same_bytes(launcher, tmp_path):
    env = fake_cuda.build(tmp_path) | {launchers.VARIABLE: launcher}
    command = [sys.executable, "-m", "tests.gpu.compare_launches"]
    root = Path(__file__).parents[2]
    result = subprocess.run(command, env=env, cwd=root, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    assert {"hopper_prefill", "hopper_split", "mla_split_kernel", "cascade_kernel"} <= {
        *result.stdout.split()
    }


def outcome(function, args, options):
    """The bits of all results, and of all arguments afterwards."""
    result = function(*args, **options)
    values = (*(result if isinstance(result, tuple) else [result]), *args)
    tensors = [each for each in values if isinstance(each, torch.Tensor)]
    return [each.contiguous().view(torch.uint8).cpu() for each in tensors]


@pytest.mark.gpu
@pytest.mark.parametrize("make", calls.EVERY)
def test_the_card_gives_the_same_bits(launcher, make, device, monkeypatch):
    monkeypatch.setattr(launchers, "_wanted", lambda: launcher)
    for seed in range(5):
        with torch.cuda.stream(torch.cuda.Stream()):
            function, args, options = make(device, seed)
            expected = outcome(function.__wrapped__, args, options)
            assert all(map(torch.equal, outcome(*make(device, seed)), expected))
    assert [type(each) for each in prepared._calls.values()] == [PreparedCall]
