"""The pool as those see it who deal in keys and not in sequences."""

import itertools
from collections.abc import Collection, Container, Hashable, Iterable, Mapping

from pagedkv.cache.prefix import Prefix, Salt, Watcher
from pagedkv.cache.tables import BlockTableManager


class KeyedPool:
    """Finds, holds and fills blocks by their keys. It has no state of its own.

    A key here is a block's, with the tag of its table or of its part of a snapshot.
    """

    def __init__(self, tables: BlockTableManager) -> None:
        self.tables = tables
        self.groups = tables._groups

    @property
    def cached(self) -> Mapping[bytes, int]:
        """The block of each key, until the cache is cleared."""
        return self.tables._index.blocks

    def watch(self, watcher: Watcher) -> None:
        self.tables._watchers.append(watcher)

    def prefix(self, token_ids: Iterable[int] | Prefix, salt: Salt = None) -> Prefix:
        return self.tables._as_prefix(token_ids, salt)

    def longest_hit(self, prefix: Prefix, *others: Container[bytes]) -> int:
        """In columns, if the keys in `others` were in the pool too."""
        return self.groups.longest_hit(_Union(self.cached, *others), prefix)

    def whole_lengths(self, prefix: Prefix) -> list[int]:
        """In columns, rising: the hit of the same tokens again, and that of a longer prompt."""
        return sorted({prefix.num_findable, len(prefix.tokens) // prefix.block_size} - {0})

    def has(self, prefix: Prefix, num_columns: int) -> bool:
        return all(key in self.cached for key in self.groups.keys_for(prefix, num_columns))

    def num_blocks_needed(self, keys: Collection[bytes]) -> int:
        """How many free blocks `hold` would take."""
        found = [self.cached[key] for key in keys if key in self.cached]
        return len(keys) - len(found) + self.tables._allocator._count_free(found)

    def hold(self, holder: Hashable, keys: Collection[bytes]) -> dict[bytes, int] | None:
        """Hold a block for each key, and return the new ones, for the keys that are not cached.

        If too few are free, nothing changes and the result is `None`.
        """
        tables, cached = self.tables, self.cached
        found = {key: cached[key] for key in keys if key in cached}
        missing = [key for key in keys if key not in found]
        if self.num_blocks_needed(keys) > tables.num_free_blocks:
            return None
        tables._allocator._acquire(found.values())
        fresh = dict(zip(missing, tables._allocate(len(missing)), strict=True))
        found |= fresh
        tables._holds[holder] = [found[key] for key in keys]
        return fresh

    def publish(self, key: bytes, block: int, column: int) -> None:
        """Make a held block findable, once it is written."""
        self.tables._publish(key, block, column)

    def let_go(self, holder: Hashable) -> None:
        """Does nothing if `holder` holds nothing, as after `reset`."""
        if (blocks := self.tables._holds.pop(holder, None)) is not None:
            self.tables._drop(blocks)
            self.tables.num_holds_ended += 1

    def next_evicted(self, count: int) -> list[tuple[bytes, int]]:
        """The keys and blocks that taking `count` blocks would evict, in that order."""
        allocator, keys = self.tables._allocator, self.tables._index.keys
        blocks = itertools.islice(allocator._kept, max(0, count - len(allocator._blank)))
        return [(keys[block], block) for block in blocks if block in keys]


class _Union:
    def __init__(self, *parts: Container[bytes]) -> None:
        self._parts = parts

    def __contains__(self, key: object) -> bool:
        return any(key in part for part in self._parts)
