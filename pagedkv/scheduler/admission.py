"""A user's order of admission, in place of first come, first served."""

import heapq
from collections.abc import Hashable
from typing import NamedTuple, Protocol

from pagedkv.cache import BlockTableManager
from pagedkv.cache.checks import as_rank, check_policy
from pagedkv.scheduler.request import Sequence
from pagedkv.scheduler.waiting import WaitingQueue

NUM_CANDIDATES = 64  # each costs a look-up in the prefix cache, for every choice


class WaitingRequest(NamedTuple):
    """A sample of a request that waits for a row."""

    request_id: Hashable
    num_tokens: int
    """Its prompt, and after a preemption its output."""
    num_cached_tokens: int
    """Those that it would find in the pool now."""
    num_times_passed: int
    """How often a later arrival was chosen in its place."""


class AdmissionPolicy(Protocol):
    def rank(self, request: WaitingRequest) -> float:
        """The lowest is admitted first, and among equals the oldest."""
        ...


class RankedQueue(WaitingQueue):
    """Lets `policy` choose among the oldest sequences of the most urgent priority.

    A choice stands until it is taken or the queue changes, so one that does not fit yet is not
    passed by smaller ones, and costs nothing while it waits.
    """

    def __init__(self, tables: BlockTableManager, policy: AdmissionPolicy) -> None:
        check_policy("admission_policy", policy)
        super().__init__()
        self._tables, self._policy = tables, policy
        self._candidates: list[Sequence] = []  # out of the heap, by rank
        self._chosen: Sequence | None = None
        self._passes: dict[Sequence, int] = {}

    def push(self, sequence: Sequence) -> None:
        super().push(sequence)
        if len(self._candidates) < NUM_CANDIDATES or sequence.rank < self._candidates[-1].rank:
            self._chosen = None

    def first(self) -> Sequence | None:
        if self._chosen is None or self._chosen.finished:
            self._gather()
            self._chosen = min(self._candidates, key=self._rank, default=None)
        return self._chosen

    def pop(self) -> None:
        assert self._chosen is not None
        index = self._candidates.index(self._chosen)
        for passed in self._candidates[:index]:
            self._passes[passed] = self._passes.get(passed, 0) + 1
        del self._candidates[index]
        self._chosen = None

    def _gather(self) -> None:
        for sequence in self._candidates:
            super().push(sequence)
        candidates = self._candidates
        candidates.clear()
        while self._heap and len(candidates) < NUM_CANDIDATES:
            if candidates and self._heap[0][1].request.priority > candidates[0].request.priority:
                break
            if not (sequence := heapq.heappop(self._heap)[1]).finished:
                candidates.append(sequence)
        self._passes = {each: count for each, count in self._passes.items() if not each.finished}

    def _rank(self, sequence: Sequence) -> float:
        num_cached = self._tables.lookup(sequence.prefix()).num_cached_tokens
        passes = self._passes.get(sequence, 0)
        facts = WaitingRequest(sequence.request.id, sequence.length, num_cached, passes)
        return as_rank("admission_policy", self._policy.rank(facts))
