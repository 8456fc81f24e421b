import sys

import pytest
import torch
import torch.distributed as dist

from tests.attention.sharded import processes


@pytest.fixture(autouse=True)
def _stay_on_loopback(monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo0" if sys.platform == "darwin" else "lo")


@pytest.fixture
def _one_rank():
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture
def run_ranks(tmp_path):
    return lambda *args, **kwargs: processes.run(tmp_path, *args, **kwargs)
