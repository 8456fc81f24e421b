import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]


def test_the_example_validates_under_torchrun(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # NCCL would need a GPU for each rank
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    example = ["examples/sharded_decode.py", "--validate", "--steps=3", "--block-size=16"]
    command = [sys.executable, "-m", *torchrun, "--nproc-per-node=2", *example]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr[-4000:]
    for rank, num_keys in enumerate([259, 256]):
        assert f"rank {rank} of 2 holds {num_keys} of 515 keys a row; equals" in result.stdout
