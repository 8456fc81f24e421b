"""A user's order of eviction, in place of the least recently freed first."""

import bisect
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol, cast

from pagedkv.cache.checks import as_rank, check_policy
from pagedkv.cache.keyed import KeyedPool
from pagedkv.cache.prefix import KEY_BYTES, Watcher
from pagedkv.cache.tables import BlockTableManager
from pagedkv.errors import InvalidArgumentError


class FreedBlock(NamedTuple):
    """A cached block whose last holder has just let go."""

    block_hash: str
    position: int
    """Of its first token."""
    num_reuses: int
    """How often it was free before, and was hit."""


class EvictionPolicy(Protocol):
    def rank(self, block: FreedBlock) -> float:
        """The lowest is evicted first, and among equals the least recently freed."""
        ...


def set_eviction_policy(tables: BlockTableManager, policy: EvictionPolicy) -> None:
    """Let `policy` order the evictions of `tables`, which must have nothing cached yet."""
    check_policy("eviction_policy", policy)
    pool = KeyedPool(tables)
    if pool.cached:
        raise InvalidArgumentError("tables has cached blocks: set the eviction policy first")
    pool.watch(_RankedBlocks(tables, policy))


class _RankedBlocks(Watcher):
    """Takes the place of the allocator's ordered dict of free blocks that are still cached."""

    def __init__(self, tables: BlockTableManager, policy: EvictionPolicy) -> None:
        self._tables, self._policy = tables, policy
        self._clock = itertools.count()
        self.cleared()

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[int]:
        return (block for _, _, block in self._order)

    def __setitem__(self, block: int, _: None) -> None:
        facts = self._facts[block]
        self._facts[block] = facts._replace(num_reuses=facts.num_reuses + 1)
        self._insert(block, as_rank("eviction_policy", self._policy.rank(facts)))

    def __delitem__(self, block: int) -> None:
        del self._order[bisect.bisect_left(self._order, self._entries.pop(block))]

    def popitem(self, last: bool) -> tuple[int, None]:
        block = self._order[-1 if last else 0][2]
        del self[block]
        return block, None

    def named(self, block: int, key: bytes, column: int, is_first: bool) -> None:
        self._facts[block] = FreedBlock(key[:KEY_BYTES].hex(), column * self._tables.block_size, 0)

    def forgotten(self, block: int, key: bytes, is_last: bool) -> None:
        if block in self._entries:  # free, and of no use now
            del self[block]
            self._insert(block, -math.inf)

    def cleared(self) -> None:
        allocator = self._tables._allocator
        allocator._blank += allocator._kept
        self._facts: dict[int, FreedBlock] = {}
        self._entries: dict[int, tuple[float, int, int]] = {}
        self._order: list[tuple[float, int, int]] = []
        allocator._kept = cast(Any, self)

    def _insert(self, block: int, rank: float) -> None:
        self._entries[block] = rank, next(self._clock), block
        bisect.insort(self._order, self._entries[block])
