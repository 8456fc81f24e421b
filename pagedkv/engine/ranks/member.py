"""What every rank does to join the others."""

import pickle
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from pagedkv.engine.limits import Limits
from pagedkv.engine.options import EngineOptions
from pagedkv.engine.ranks.collectives import Collectives
from pagedkv.engine.ranks.link import Link, meet
from pagedkv.engine.ranks.place import Place, names_one_card
from pagedkv.engine.ranks.sharding.part import Part

_JOB = "job"


class Job(NamedTuple):
    """Rank 0's arguments, which hold for all."""

    model: str | Path
    options: EngineOptions

    def post(self, store: dist.Store) -> None:
        store.set(_JOB, pickle.dumps(self))  # type: ignore[arg-type]

    @staticmethod
    def find(store: dist.Store) -> "Job | None":
        return pickle.loads(store.get(_JOB)) if store.check([_JOB]) else None


class Member:
    """All ranks call the methods in the order in which they stand here."""

    _store: dist.Store

    def __init__(self, place: Place, options: EngineOptions) -> None:
        self.place, self.device = place, place.device(options)
        self._uses_nccl = self.device.type == "cuda" and not names_one_card(options)
        self._link: Link | None = None
        self._collectives: Collectives | None = None

    def connect(self) -> None:
        self._meet("present")
        self._link = link = Link(self._store, self.place)
        self._watch(link)
        self._collectives = collectives = Collectives(
            self._store, self.place, self.device, uses_nccl=self._uses_nccl
        )
        self._meet("connected")
        collectives.warm_up()
        self._meet("warm")  # so that a bad checkpoint gives rank 0 its own error, and not another's

    def shard(self) -> Part:
        assert self._collectives is not None
        return Part(self._collectives)

    def share_limits(self, limits: Limits) -> Limits:
        """Rank 0's, so that all capture the same shapes."""
        return self._meet("limits", limits)[0]

    def smallest_pool(self, num_blocks: int) -> int:
        """One scheduler names the blocks of all."""
        return min(self._meet("pool", num_blocks))

    def await_start(self) -> None:
        """From here on a wait for another rank has a limit."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self._meet("started")

    def check(self) -> None:
        """Raise if it is in vain to wait for the others."""

    def _watch(self, link: Link) -> None:
        """Start to listen."""
        raise NotImplementedError

    def _meet(self, name: str, value: Any = None) -> list[Any]:
        return meet(self._store, self.place, name, value, self.check)
