"""Ranks that torchrun has started. They outlast an engine, and serve rank 0's next one."""

import atexit
import contextlib
import functools
import itertools
import os
import time
from collections.abc import Iterator

import torch.distributed as dist

from pagedkv.engine.ranks.link import POLL_SECONDS
from pagedkv.engine.ranks.member import Job
from pagedkv.engine.ranks.place import Place
from pagedkv.errors import InvalidArgumentError

_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_FINISHED = "finished"


def find_place(size: int) -> Place | None:
    """`None` unless this is one of several processes of torchrun's."""
    if not all(name in os.environ for name in (*_VARIABLES, "MASTER_ADDR", "MASTER_PORT")):
        return None
    place = Place(*(int(os.environ[name]) for name in _VARIABLES))
    if place.size not in (1, size):
        raise InvalidArgumentError(
            f"tensor_parallel_size is {size}, but torchrun has started {place.size} processes"
        )
    return place if place.size > 1 else None


class Peers:
    """The other ranks as rank 0 sees them. torchrun ends them all if one of them fails."""

    _numbers = itertools.count()
    _holder: "Peers | None" = None
    _are_lost = False

    def __init__(self, place: Place) -> None:
        if Peers._are_lost:
            raise InvalidArgumentError("torchrun's ranks have ended with an earlier engine")
        if Peers._holder is not None:
            raise InvalidArgumentError(
                "torchrun's ranks serve one engine at a time: shut the other down first"
            )
        self.place = place

    def start(self) -> dist.Store:
        Peers._holder = self
        return dist.PrefixStore(str(next(self._numbers)), _store())

    def ended(self) -> str | None:
        return None

    def kill(self) -> None:
        """They end when their link to rank 0 does."""
        Peers._are_lost = True

    def close(self) -> None:
        Peers._holder = None


def jobs() -> Iterator[tuple[dist.Store, Job]]:
    """For the other ranks: each engine that rank 0 starts, until its program ends."""
    for number in itertools.count():
        store = dist.PrefixStore(str(number), _store())
        while (job := Job.find(store)) is None:
            if _store().check([_FINISHED]):
                return
            time.sleep(POLL_SECONDS)
        yield store, job


@functools.cache
def release_others_at_exit() -> None:
    """For rank 0: end `jobs` on the others when this program ends."""
    atexit.register(_finish, _store())


@functools.cache
def _store() -> dist.Store:
    shared, _rank, _size = next(dist.rendezvous("env://"))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # the store outlasts a restart
    return dist.PrefixStore(f"pagedkv/{attempt}", shared)


def _finish(store: dist.Store) -> None:
    with contextlib.suppress(RuntimeError):  # torchrun may be gone
        store.set(_FINISHED, "")
