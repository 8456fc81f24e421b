"""A block table for each sequence, over one pool with a prefix cache."""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace

from pagedkv.cache.allocator import BlockAllocator
from pagedkv.cache.checks import as_ids, as_integer, check_hashable, ensure
from pagedkv.cache.prefix import Prefix, PrefixIndex, Salt, root_key
from pagedkv.errors import InvalidArgumentError


@dataclass(frozen=True, slots=True)
class Lookup:
    """What adding a sequence now, and extending it over the rest of its tokens, would mean."""

    num_cached_tokens: int
    num_blocks_needed: int
    """By how much `num_free_blocks` would fall. Cached blocks that nobody holds count too."""


@dataclass(frozen=True, slots=True)
class Extension:
    """Room for new tokens."""

    slots: list[int]
    """Where each token's K and V go: `block * block_size + offset`."""
    copies: list[tuple[int, int]]
    """(source, destination) blocks to copy, in order, before any of the slots is written."""
    first_changed: int
    """The block table is as it was before this entry."""


@dataclass(frozen=True, slots=True)
class CacheStats:
    """The pool now, and counts since it was made."""

    num_blocks: int
    num_free_blocks: int
    num_cached_blocks: int
    """Blocks that a lookup can find, held or not."""
    num_sequences: int
    num_queried_tokens: int
    """Tokens given to `add`."""
    num_hit_tokens: int
    """Those of them that were cached."""
    num_evictions: int


@dataclass(slots=True)
class _Table:
    blocks: list[int]
    length: int
    committed: Prefix
    index: PrefixIndex
    """Where its blocks may be published: the index that was current when it began."""


class BlockTableManager:
    """Maps each sequence's positions to slots, sharing blocks wherever that is safe.

    A sequence is made longer in two moves. `extend` gives slots, and needs only a count.
    `commit` names the tokens once their K and V are written, and lets others find them::

        | committed | extended, not yet named | rest of the last block |
        0     num_committed                length

    A call that raises has changed nothing. Not thread-safe.
    """

    def __init__(
        self, num_blocks: int, block_size: int = 16, *, prefix_caching: bool = True
    ) -> None:
        self.block_size = as_integer("block_size", block_size, low=1)
        self.prefix_caching = prefix_caching
        self._allocator = BlockAllocator(num_blocks)
        self.num_blocks = self._allocator.num_blocks
        self._index = PrefixIndex()
        self._tables: dict[Hashable, _Table] = {}
        self._num_queried_tokens = self._num_hit_tokens = self._num_evictions = 0

    def __contains__(self, seq_id: Hashable) -> bool:
        return seq_id in self._tables

    @property
    def num_free_blocks(self) -> int:
        """Blocks that no sequence holds, cached ones included."""
        return self._allocator.num_free

    def length(self, seq_id: Hashable) -> int:
        return self._table(seq_id).length

    def num_committed(self, seq_id: Hashable) -> int:
        return len(self._table(seq_id).committed.tokens)

    def block_table(self, seq_id: Hashable, *, start: int = 0) -> list[int]:
        """A copy of the sequence's block ids, from entry `start` on."""
        return self._table(seq_id).blocks[as_integer("start", start) :]

    def num_blocks_needed(self, seq_id: Hashable, num_tokens: int) -> int:
        """How many free blocks `extend` would take, a copy of a shared last block included."""
        table = self._table(seq_id)
        num_tokens = as_integer("num_tokens", num_tokens)
        return self._blocks_for(table.length + num_tokens) - self._num_kept(table, num_tokens)

    def lookup(self, token_ids: Iterable[int] | Prefix, *, salt: Salt = None) -> Lookup:
        """Say how much of `token_ids` is cached. Changes nothing, not even the eviction order."""
        prefix = self._as_prefix(token_ids, salt)
        hits = self._index.match(prefix)
        num_missing = self._blocks_for(len(prefix.tokens)) - len(hits)
        return Lookup(len(hits) * self.block_size, num_missing + self._allocator._count_free(hits))

    def add(
        self, seq_id: Hashable, token_ids: Iterable[int] | Prefix = (), *, salt: Salt = None
    ) -> int:
        """Start a sequence on the longest cached prefix of `token_ids`, and return its length.

        The prefix is whole blocks, and stops short of the last token. Only sequences with equal
        `salt` share blocks.
        """
        self._check_new("seq_id", seq_id)
        prefix = self._as_prefix(token_ids, salt)
        hits = self._index.match(prefix)
        length = len(hits) * self.block_size
        self._allocator._acquire(hits)
        self._tables[seq_id] = _Table(hits, length, prefix.head(length), self._index)
        self._num_queried_tokens += len(prefix.tokens)
        self._num_hit_tokens += length
        return length

    def extend(self, seq_id: Hashable, num_tokens: int) -> Extension:
        """Make room for `num_tokens` more tokens, or raise `OutOfBlocksError`."""
        table = self._table(seq_id)
        num_tokens = as_integer("num_tokens", num_tokens)
        start, end = table.length, table.length + num_tokens
        num_kept = self._num_kept(table, num_tokens)
        fresh = self._allocator.allocate(self._blocks_for(end) - num_kept)
        self._num_evictions += sum(map(self._index.forget, fresh))
        copies = [(shared, fresh[0]) for shared in table.blocks[num_kept:]]
        self._drop_blocks(table, num_kept)
        table.blocks += fresh
        table.length = end
        if num_tokens:
            # The block may be findable under the tokens of a longer sequence that has since left.
            self._index.forget(table.blocks[start // self.block_size])
        return Extension(self._slots(table, start, end), copies, num_kept)

    def commit(self, seq_id: Hashable, token_ids: Iterable[int], *, start: int) -> None:
        """Name the tokens from position `start` on, whose K and V are written or queued.

        Blocks that this fills become findable. `start` must be `num_committed(seq_id)`: naming a
        token twice, or skipping one, would cache K and V under the wrong tokens.
        """
        table = self._table(seq_id)
        tokens = as_ids("token_ids", token_ids)
        known = table.committed.tokens
        if as_integer("start", start) != len(known):
            raise InvalidArgumentError(f"start is {start}, but {len(known)} tokens are committed")
        if len(known) + len(tokens) > table.length:
            raise InvalidArgumentError(
                f"token_ids would end at {len(known) + len(tokens)}, "
                f"but the sequence is extended only to {table.length}"
            )
        first = len(known) // self.block_size
        known.extend(tokens)
        if self.prefix_caching and table.index is self._index:
            for column in range(first, len(known) // self.block_size):
                self._publish(table.committed.key(column), table.blocks[column])

    def fork(self, parent_id: Hashable, child_id: Hashable) -> None:
        """Start a sequence that shares all the parent's blocks. Takes no block.

        Whichever of the two first appends to a shared, partly filled block gets a copy of it, so
        the parent's slots must be written, or queued, before that copy is made.
        """
        parent = self._table(parent_id, "parent_id")
        self._check_new("child_id", child_id)
        self._allocator._acquire(parent.blocks)
        self._tables[child_id] = replace(
            parent, blocks=parent.blocks.copy(), committed=parent.committed.head(parent.length)
        )

    def truncate(self, seq_id: Hashable, length: int) -> None:
        """Take back the tokens from `length` on. Those that nobody shares leave the cache too."""
        table = self._table(seq_id)
        length = as_integer("length", length, high=table.length)
        if length == table.length:
            return
        for block in table.blocks[length // self.block_size :]:
            if self._allocator.ref_count(block) == 1:
                self._index.forget(block)
        self._drop_blocks(table, self._blocks_for(length))
        table.length = length
        table.committed.cut(length)

    def free(self, seq_id: Hashable) -> None:
        """End a sequence. Its full, committed blocks stay findable until they are needed."""
        self._drop_blocks(self._table(seq_id), 0)
        del self._tables[seq_id]

    def reset_prefix_cache(self) -> None:
        """Forget everything cached, as after a change of weights.

        Live sequences go on, but none of their blocks, present or future, will be found.
        """
        self._index = PrefixIndex()

    def reset(self) -> None:
        """End every sequence and forget everything cached, even after an interrupted call."""
        self._tables = {}
        self._index = PrefixIndex()
        self._allocator = BlockAllocator(self.num_blocks)

    def stats(self) -> CacheStats:
        return CacheStats(
            num_blocks=self.num_blocks,
            num_free_blocks=self.num_free_blocks,
            num_cached_blocks=len(self._index.blocks),
            num_sequences=len(self._tables),
            num_queried_tokens=self._num_queried_tokens,
            num_hit_tokens=self._num_hit_tokens,
            num_evictions=self._num_evictions,
        )

    def check(self) -> None:
        """Raise `InvariantError` if anything is inconsistent. Visits the whole pool."""
        self._allocator.check()
        self._index.check()
        holders = Counter(block for table in self._tables.values() for block in table.blocks)
        counts = {block: count for block, count in enumerate(self._allocator._ref_counts) if count}
        ensure(counts == dict(holders), "the reference counts do not match the block tables")
        ensure(
            self._index.keys.keys().isdisjoint(self._allocator._blank),
            "a findable block is listed as blank",
        )
        ensure(not any(map(self._index.has_twin, self._allocator._kept)), "a free block has a twin")
        for seq_id, table in self._tables.items():
            self._check_table(f"sequence {seq_id!r}", table)

    def _check_table(self, name: str, table: _Table) -> None:
        blocks, tokens = table.blocks, table.committed.tokens
        ensure(len(blocks) == self._blocks_for(table.length), f"{name} has the wrong block count")
        ensure(len(set(blocks)) == len(blocks), f"{name} holds a block twice")
        ensure(len(tokens) <= table.length, f"{name} is committed past its end")
        rehashed = Prefix(tokens, self.block_size, table.committed.chain[:1])
        for column, block in enumerate(blocks[: len(tokens) // self.block_size]):
            key = rehashed.key(column)
            ensure(self._index.keys.get(block, key) == key, f"{name} has a misnamed block")

    def _table(self, seq_id: Hashable, name: str = "seq_id") -> _Table:
        try:
            return self._tables[seq_id]
        except (KeyError, TypeError):
            raise InvalidArgumentError(f"{name} {seq_id!r} is not a live sequence") from None

    def _check_new(self, name: str, seq_id: Hashable) -> None:
        check_hashable(name, seq_id)
        if seq_id in self._tables:
            raise InvalidArgumentError(f"{name} {seq_id!r} is already in use")

    def _as_prefix(self, token_ids: Iterable[int] | Prefix, salt: Salt) -> Prefix:
        if isinstance(token_ids, Prefix):  # the scheduler's way to hash a prompt only once
            return token_ids
        return Prefix(as_ids("token_ids", token_ids), self.block_size, [root_key(salt)])

    def _blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def _num_kept(self, table: _Table, num_tokens: int) -> int:
        """How many blocks an extension leaves in place: all but a shared one it would write to."""
        writes_to_last = num_tokens > 0 and table.length % self.block_size > 0
        must_copy = writes_to_last and self._allocator.ref_count(table.blocks[-1]) > 1
        return len(table.blocks) - must_copy

    def _drop_blocks(self, table: _Table, num_kept: int) -> None:
        # The tail goes first, and so is evicted first: it is of no use without the head.
        dropped = table.blocks[num_kept:][::-1]
        for block in filter(self._index.has_twin, dropped):
            if self._allocator.ref_count(block) == 1:
                self._index.forget(block)  # its twin is held, and serves as well
        self._allocator._release(dropped, keep=self._index.keys)
        del table.blocks[num_kept:]

    def _publish(self, key: bytes, block: int) -> None:
        twin = self._index.blocks.get(key)
        if twin is not None and not self._allocator.ref_count(twin):
            self._index.forget(twin)  # it would be evicted before the blocks that follow ours
        self._index.forget(block)  # a fork may have named it otherwise
        self._index.add(key, block)

    def _slots(self, table: _Table, start: int, end: int) -> list[int]:
        size = self.block_size
        slots: list[int] = []
        for column in range(start // size, self._blocks_for(end)):
            first = column * size
            shift = table.blocks[column] * size - first
            slots += range(max(start, first) + shift, min(end, first + size) + shift)
        return slots
