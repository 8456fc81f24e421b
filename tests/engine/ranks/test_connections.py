"""The groups over which ranks talk."""

import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import torch.distributed as dist

from pagedkv.engine.ranks.link import FRAME_BYTES, Link
from pagedkv.engine.ranks.place import Place
from pagedkv.errors import RankLostError
from tests.engine.ranks.processes import PATIENCE
from tests.engine.ranks.threads import on_each_rank


@pytest.mark.parametrize("local_size", [2, 1])
def test_messages_around_the_size_of_a_frame(local_size, monkeypatch):
    """With a `local_size` of 1 each rank takes itself for alone on its machine."""
    [loopback] = (name for name in psutil.net_if_addrs() if name in ("lo", "lo0"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback)
    store, sizes = dist.HashStore(), [0, *range(FRAME_BYTES - 40, FRAME_BYTES), 10**6]
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda rank: Link(store, Place(rank, 2, 0, local_size)), (0, 1))
        for size in sizes:
            received = pool.submit(second.receive, 0)
            first.send(b"x" * size, [1])
            assert received.result(PATIENCE) == b"x" * size


def test_an_abort_ends_the_wait_for_a_rank_that_cannot_be_killed():
    has_ended = threading.Event()

    def run(ranks):
        if ranks.rank == 1:
            return has_ended.wait(PATIENCE)
        threading.Timer(0.1, ranks.abort).start()
        with pytest.raises(RankLostError):
            ranks.sum(torch.ones(4))
        return has_ended.set()

    assert on_each_rank(2, run)[1]
