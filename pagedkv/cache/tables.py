"""Block tables for each sequence, over one pool with a prefix cache."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pagedkv.cache.allocator import BlockAllocator
from pagedkv.cache.checks import as_ids, as_integer, check_hashable, ensure
from pagedkv.cache.groups import Groups
from pagedkv.cache.prefix import Prefix, PrefixIndex, Salt, Watcher, root_key
from pagedkv.cache.retention import Full, Retention
from pagedkv.errors import InvalidArgumentError, OutOfBlocksError

NO_BLOCK = -1
"""Stands in a table for a block behind a window, which attention does not read."""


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
    """Where each token's K and V go in the first group: `block * block_size + offset`."""
    copies: list[tuple[int, int]]
    """(source, destination) blocks to copy, in order, before any of the slots is written."""
    first_changed: int
    """The block tables are as they were before this entry."""


class Changes(NamedTuple):
    """What `reserve` did to a sequence's tables."""

    first_changed: int
    blocks: list[list[int]]
    """For each table, its entries from `first_changed` on."""
    copies: list[tuple[int, int]]
    """(source, destination) blocks to copy, in order, before any new token is written."""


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
    blocks: list[list[int]]
    """By group, then by column."""
    firsts: list[int]
    """By group: the entries before this one are `NO_BLOCK`."""
    length: int
    committed: Prefix
    index: PrefixIndex
    """Where its blocks may be published: the index that was current when it began."""
    loading: list[int] = field(default_factory=list)
    """The snapshot of its hit, until a token is committed."""
    saving: dict[int, list[int]] = field(default_factory=dict)
    """Snapshots by their length, until that is committed."""

    def held(self, start: int = 0) -> list[int]:
        """The blocks in its tables from column `start` on, column by column."""
        if len(self.blocks) == 1:
            return self.blocks[0][max(start, self.firsts[0]) :]
        start = max(start, min(self.firsts))
        columns = zip(*(blocks[start:] for blocks in self.blocks), strict=True)
        return [block for column in columns for block in column if block != NO_BLOCK]

    def snapshots(self) -> list[int]:
        return [*self.loading, *(block for blocks in self.saving.values() for block in blocks)]


class BlockTableManager:
    """Maps each sequence's positions to slots, sharing blocks wherever that is safe.

    A sequence is made longer in two moves. `extend` gives slots, and needs only a count.
    `commit` names the tokens once their K and V are written, and lets others find them::

        | committed | extended, not yet named | rest of the last block |
        0     num_committed                length

    Layers that keep the same tokens form a group, and a sequence has a table for each of `groups`.
    All are of one length, and `release` gives back the blocks that a group needs no more.

    A call that raises has changed nothing. Not thread-safe.
    """

    def __init__(
        self,
        num_blocks: int,
        block_size: int = 16,
        *,
        prefix_caching: bool = True,
        groups: Sequence[Retention] = (Full(),),
    ) -> None:
        self.block_size = as_integer("block_size", block_size, low=1)
        self.prefix_caching = prefix_caching
        self._allocator = BlockAllocator(num_blocks)
        self.num_blocks = self._allocator.num_blocks
        self._groups = Groups(groups, self.num_blocks, self.block_size)
        self.groups = self._groups.all
        self.num_tables = len(self._groups.paged)
        self.has_windows = not self._groups.keep_all
        self.has_state = self._groups.recurrent is not None
        self.max_length = self._groups.max_length()
        """How long a sequence can get with the pool to itself, or `None` if there is no limit."""
        self._tables: dict[Hashable, _Table] = {}
        # These three belong to `KeyedPool`, through which others than sequences use the pool.
        self._watchers: list[Watcher] = []
        self._holds: dict[Hashable, list[int]] = {}
        self.num_holds_ended = 0
        self._index = PrefixIndex(self._watchers)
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

    def block_table(self, seq_id: Hashable, *, start: int = 0, group: int = 0) -> list[int]:
        """A copy of the sequence's block ids, from entry `start` on."""
        group = as_integer("group", group, high=self.num_tables - 1)
        return self._table(seq_id).blocks[group][as_integer("start", start) :]

    def slots(self, seq_id: Hashable, start: int, end: int, *, group: int = 0) -> list[int]:
        """Where the K and V of the positions from `start` up to `end` are."""
        table, size = self._table(seq_id), self.block_size
        group = as_integer("group", group, high=self.num_tables - 1)
        start = as_integer("start", start, low=table.firsts[group] * size)
        end = as_integer("end", end, low=start, high=table.length)
        slots: list[int] = []
        for column in range(start // size, self._blocks_for(end)):
            first = column * size
            shift = table.blocks[group][column] * size - first
            slots += range(max(start, first) + shift, min(end, first + size) + shift)
        return slots

    def num_blocks_needed(self, seq_id: Hashable, num_tokens: int) -> int:
        """How many free blocks `extend` would take, copies of shared last blocks included."""
        table = self._table(seq_id)
        num_tokens = as_integer("num_tokens", num_tokens)
        num_new = self._blocks_for(table.length + num_tokens) - len(table.blocks[0])
        return num_new * self.num_tables + (len(self._shared_ends(table)) if num_tokens else 0)

    def peak_blocks(self, length: int, *, ahead: int | None = None) -> int:
        """The most blocks that a sequence holds on its way to `length` tokens.

        It is extended by at most `ahead` tokens at a time, from a block boundary, and then
        committed and released. `None` means all at once.
        """
        return sum(self._groups.most_held(as_integer("length", length), _checked_ahead(ahead)))

    def lookup(
        self, token_ids: Iterable[int] | Prefix, *, salt: Salt = None, ahead: int | None = None
    ) -> Lookup:
        """Say how much of `token_ids` is cached. Changes nothing, not even the eviction order.

        With `ahead`, as in `peak_blocks`, the blocks needed are the most at any one time.
        """
        prefix, count_free = self._as_prefix(token_ids, salt), self._allocator._count_free
        peaks = self._groups.most_held(len(prefix.tokens), _checked_ahead(ahead))
        hit = self._groups.match(self._index, prefix)
        num_missing = self._blocks_for(len(prefix.tokens)) - hit.num_columns
        num_needed = count_free(hit.snapshot)
        for blocks, peak in zip(hit.blocks, peaks, strict=True):
            num_needed += min(num_missing + count_free(blocks), peak)
        return Lookup(hit.num_columns * self.block_size, num_needed)

    def add(
        self, seq_id: Hashable, token_ids: Iterable[int] | Prefix = (), *, salt: Salt = None
    ) -> int:
        """Start a sequence on the longest cached prefix of `token_ids`, and return its length.

        The prefix is whole blocks, and stops short of the last token. Only sequences with equal
        `salt` share blocks.
        """
        self._check_new("seq_id", seq_id)
        prefix = self._as_prefix(token_ids, salt)
        count, hits, snapshot = self._groups.match(self._index, prefix)
        length, firsts = count * self.block_size, [count - len(found) for found in hits]
        for found in *hits, snapshot:
            self._allocator._acquire(found)
        blocks = [[NO_BLOCK] * first + found for first, found in zip(firsts, hits, strict=True)]
        committed = prefix.head(length)
        self._tables[seq_id] = _Table(blocks, firsts, length, committed, self._index, snapshot)
        self._num_queried_tokens += len(prefix.tokens)
        self._num_hit_tokens += length
        return length

    def extend(self, seq_id: Hashable, num_tokens: int) -> Extension:
        """Make room for `num_tokens` more tokens, or raise `OutOfBlocksError`."""
        start = self._table(seq_id).length
        end = start + as_integer("num_tokens", num_tokens)
        changes = self.reserve(seq_id, end)
        if changes is None:
            raise OutOfBlocksError(
                f"{self.num_blocks_needed(seq_id, num_tokens)} blocks are needed, but "
                f"{self.num_free_blocks} of {self.num_blocks} are free"
            )
        return Extension(self.slots(seq_id, start, end), changes.copies, changes.first_changed)

    def reserve(self, seq_id: Hashable, length: int) -> Changes | None:
        """Extend the sequence to `length` tokens, or return `None` if too few blocks are free."""
        table = self._table(seq_id)
        length = as_integer("length", length, low=table.length)
        first_changed = len(table.blocks[0])
        num_new = self._blocks_for(length) - first_changed
        writes_to_ends = length > table.length and table.length % self.block_size > 0
        shared = self._shared_ends(table) if writes_to_ends else ()
        num_needed = num_new * self.num_tables + len(shared)
        if num_needed > self._allocator.num_free:
            return None
        fresh, copies = self._allocate(num_needed), []
        for blocks in shared:
            copies.append((blocks[-1], fresh.pop(0)))
            self._drop(blocks[-1:])
            blocks[-1] = copies[-1][1]
        first_changed -= bool(shared)
        changed = []
        for group, blocks in enumerate(table.blocks):
            if writes_to_ends:
                # It may be findable under the tokens of a longer sequence that has since left.
                self._index.forget(blocks[-1])
            blocks += fresh[group * num_new : (group + 1) * num_new]
            changed.append(blocks[first_changed:])
        table.length = length
        return Changes(first_changed, changed, copies)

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
        if self._publishes(table):
            for column in range(first, len(known) // self.block_size):
                key = table.committed.key(column)
                for group, tag in enumerate(self._groups.table_tags):
                    self._publish(key + tag, table.blocks[group][column], column)
        if self.has_state and tokens:
            self._settle_snapshots(table)

    def release(self, seq_id: Hashable) -> int:
        """Give back the blocks that no token after the committed ones needs, and count them.

        Uncommitted tokens, such as those of a step in flight, keep all that they read. The blocks
        stay findable until they are needed, but the sequence cannot be truncated back to them.
        """
        table, released = self._table(seq_id), []
        for group, first in enumerate(self._groups.first_columns(len(table.committed.tokens))):
            blocks, start = table.blocks[group], table.firsts[group]
            if first > start:
                released += blocks[start:first]
                blocks[start:first] = [NO_BLOCK] * (first - start)
                table.firsts[group] = first
        self._drop(released)
        return len(released)

    def snapshot_to_load(self, seq_id: Hashable) -> list[int]:
        """The blocks with the recurrent state at the end of the sequence's hit.

        It holds them from `add` until it commits a token. With none, the state starts as zeros.
        """
        return self._table(seq_id).loading.copy()

    def snapshot_lengths(
        self, token_ids: Iterable[int] | Prefix, *, salt: Salt = None
    ) -> list[int]:
        """The lengths, rising, at which this prompt lacks a snapshot that is likely to be hit."""
        prefix = self._as_prefix(token_ids, salt)
        if not (self.has_state and self.prefix_caching):
            return []
        return self._groups.snapshot_lengths(self._index, prefix)

    def reserve_snapshot(self, seq_id: Hashable, length: int) -> list[int] | None:
        """Blocks for the recurrent state after `length` tokens, or `None` if too few are free.

        Fill them before committing that far, which makes them findable and lets go of them.
        """
        table, count = self._table(seq_id), len(self._groups.snapshot_tags)
        if not self.has_state:
            raise InvalidArgumentError("groups has no Recurrent, so there is no state to save")
        length = as_integer(
            "length", length, low=len(table.committed.tokens) + 1, high=table.length
        )
        if length % self.block_size or length in table.saving:
            raise InvalidArgumentError(f"length {length} is no block boundary, or has a snapshot")
        if count > self._allocator.num_free:
            return None
        table.saving[length] = self._allocate(count)
        return table.saving[length].copy()

    def fork(self, parent_id: Hashable, child_id: Hashable) -> None:
        """Start a sequence that shares all the parent's blocks. Takes no block.

        Whichever of the two first appends to a shared, partly filled block gets a copy of it, so
        the parent's slots must be written, or queued, before that copy is made. A running
        recurrent state is the caller's to copy.
        """
        parent = self._table(parent_id, "parent_id")
        self._check_new("child_id", child_id)
        self._allocator._acquire(parent.held())
        self._tables[child_id] = _Table(
            [blocks.copy() for blocks in parent.blocks],
            parent.firsts.copy(),
            parent.length,
            parent.committed.head(parent.length),
            parent.index,
        )

    def truncate(self, seq_id: Hashable, length: int) -> None:
        """Take back the tokens from `length` on. Those that nobody shares leave the cache too."""
        table = self._table(seq_id)
        length = as_integer("length", length, high=table.length)
        if length == table.length:
            return
        needed = zip(self._groups.first_columns(length), table.firsts, strict=True)
        if any(column < first for column, first in needed):
            raise InvalidArgumentError(f"length {length} needs blocks that were released")
        if self.has_state and length < len(table.committed.tokens):
            raise InvalidArgumentError(f"length {length} is behind the committed recurrent state")
        for block in table.held(length // self.block_size):
            if self._allocator.ref_count(block) == 1:
                self._index.forget(block)
        self._drop(table.held(self._blocks_for(length)))
        for blocks in table.blocks:
            del blocks[self._blocks_for(length) :]
        for end in [end for end in table.saving if end > length]:
            self._drop(table.saving.pop(end))
        table.length = length
        table.committed.cut(length)

    def free(self, seq_id: Hashable) -> None:
        """End a sequence. Its full, committed blocks stay findable until they are needed."""
        table = self._table(seq_id)
        self._drop(table.held() + table.snapshots())
        del self._tables[seq_id]
        if self._publishes(table):
            for watcher in self._watchers:
                watcher.ended(table.committed)

    def reset_prefix_cache(self) -> None:
        """Forget everything cached, as after a change of weights.

        Live sequences go on, but none of their blocks, present or future, will be found.
        """
        self._index = PrefixIndex(self._watchers)
        for watcher in self._watchers:
            watcher.cleared()

    def reset(self) -> None:
        """End every sequence and forget everything cached, even after an interrupted call."""
        self._tables, self._holds = {}, {}
        self._allocator = BlockAllocator(self.num_blocks)
        self.reset_prefix_cache()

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
        tables = self._tables.values()
        holders = Counter(block for table in tables for block in table.held() + table.snapshots())
        holders.update(block for blocks in self._holds.values() for block in blocks)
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
        held, tokens = table.held() + table.snapshots(), table.committed.tokens
        ensure(len(set(held)) == len(held), f"{name} holds a block twice")
        ensure(len(tokens) <= table.length, f"{name} is committed past its end")
        rehashed = Prefix(tokens, self.block_size, table.committed.chain[:1])
        needed = self._groups.first_columns(len(tokens))
        for group, blocks in enumerate(table.blocks):
            first, tag = table.firsts[group], self._groups.table_tags[group]
            ensure(
                len(blocks) == self._blocks_for(table.length), f"{name} has the wrong block count"
            )
            ensure(first <= needed[group], f"{name} has released a block that it needs")
            ensure(blocks.count(NO_BLOCK) == first, f"{name} has a hole in its table")
            for column in range(first, len(tokens) // self.block_size):
                key = rehashed.key(column) + tag
                named = self._index.keys.get(blocks[column], key)
                ensure(named == key, f"{name} has a misnamed block")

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

    def _shared_ends(self, table: _Table) -> list[list[int]]:
        """The tables whose last block is partly filled and shared, so that a write needs a copy."""
        if table.length % self.block_size == 0:
            return []
        return [blocks for blocks in table.blocks if self._allocator.ref_count(blocks[-1]) > 1]

    def _allocate(self, count: int) -> list[int]:
        fresh = self._allocator.allocate(count)
        self._num_evictions += sum(map(self._index.forget, fresh))
        return fresh

    def _drop(self, blocks: list[int]) -> None:
        # The tail goes first, and so is evicted first: it is of no use without the head.
        for block in filter(self._index.has_twin, reversed(blocks)):
            if self._allocator.ref_count(block) == 1:
                self._index.forget(block)  # its twin is held, and serves as well
        self._allocator._release(reversed(blocks), keep=self._index.keys)

    def _publishes(self, table: _Table) -> bool:
        return self.prefix_caching and table.index is self._index

    def _settle_snapshots(self, table: _Table) -> None:
        """Let go of the snapshots that the newly committed tokens have read or written."""
        self._drop(table.loading)
        table.loading = []
        for length in [end for end in table.saving if end <= len(table.committed.tokens)]:
            blocks = table.saving.pop(length)
            if self._publishes(table):
                column = length // self.block_size - 1
                for tag, block in zip(self._groups.snapshot_tags, blocks, strict=True):
                    self._publish(table.committed.key(column) + tag, block, column)
            self._drop(blocks)

    def _publish(self, key: bytes, block: int, column: int) -> None:
        twin = self._index.blocks.get(key)
        self._index.forget(block)  # a fork may have named it otherwise
        self._index.add(key, block, column)
        if twin is not None and not self._allocator.ref_count(twin):
            self._index.forget(twin)  # it would be evicted before the blocks that follow ours


def _checked_ahead(ahead: int | None) -> int | None:
    return None if ahead is None else as_integer("ahead", ahead, low=1)
