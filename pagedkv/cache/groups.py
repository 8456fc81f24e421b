"""The groups of layers that draw on one pool: the hit that they agree on, and what they hold."""

import bisect
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from pagedkv.cache.prefix import Prefix, PrefixIndex
from pagedkv.cache.retention import Recurrent, Retention
from pagedkv.errors import InvalidArgumentError


class Hit(NamedTuple):
    """A cached prefix."""

    num_columns: int
    blocks: list[list[int]]
    """For each table, the prefix's last blocks: those that later tokens need."""
    snapshot: list[int]


class Groups:
    """Each group but a `Recurrent` one has a block table, and the tables are numbered alike.

    All share one prefix index. A tag after a block's key says which table it is for, or which part
    of a snapshot it is.
    """

    def __init__(self, groups: Sequence[Retention], num_blocks: int, block_size: int) -> None:
        self.all = tuple(groups) if isinstance(groups, Sequence) else ()
        if not self.all or not all(isinstance(group, Retention) for group in self.all):
            raise InvalidArgumentError(f"groups must be a list of Retention, not {groups!r}")
        last = self.all[-1]
        self.recurrent = last if isinstance(last, Recurrent) else None
        self.paged = self.all[:-1] if self.recurrent else self.all
        if not self.paged or any(isinstance(group, Recurrent) for group in self.paged):
            raise InvalidArgumentError("groups may have one Recurrent, which follows the others")
        self.keep_all = all(group.span is None for group in self.paged)
        self._num_blocks = num_blocks
        self._block_size = block_size
        count = len(self.paged)
        num_tags = count + (self.recurrent.num_blocks if self.recurrent else 0)
        tags = [b"%d" % index if index else b"" for index in range(num_tags)]
        self.table_tags, self.snapshot_tags = tags[:count], tags[count:]

    def first_columns(self, length: int) -> list[int]:
        """In each table, the first entry that the tokens from `length` on need."""
        return [group.first_needed(length) // self._block_size for group in self.paged]

    def most_held(self, length: int, ahead: int | None) -> list[int]:
        """The most blocks in each table of a sequence that grows by `ahead` tokens at a time."""
        size = self._block_size
        whole = -(-length // size)
        return [
            whole
            if group.span is None or ahead is None
            else min(whole, -(-group.span // size) + -(-ahead // size))
            for group in self.paged
        ]

    def max_length(self) -> int | None:
        """How long a sequence can get with the pool to itself, or `None` if there is no limit."""
        size, columns = self._block_size, range(1, self._num_blocks + 2)
        fitting = bisect.bisect(
            columns, self._num_blocks, key=lambda count: sum(self.most_held(count * size, 1))
        )
        return None if fitting == len(columns) else fitting * size

    def longest_hit(self, cached: Container[bytes], prefix: Prefix) -> int:
        """How many columns a sequence could skip if the keys in `cached` were in the pool."""
        # A hit holds its snapshot for a step, which must not keep a lone sequence from running.
        is_tight = self.recurrent is not None and (
            sum(self.most_held(len(prefix.tokens), 1)) + len(self.snapshot_tags) > self._num_blocks
        )
        return 0 if is_tight else self._agree(cached, prefix, len(self.all))

    def keys_for(self, prefix: Prefix, count: int) -> dict[bytes, int]:
        """All keys that a hit of `count` columns needs, column by column, with their columns."""
        if not count:
            return {}
        firsts = [min(first, count - 1) for first in self.first_columns(count * self._block_size)]
        keys = {
            prefix.key(column) + tag: column
            for column in range(min(firsts), count)
            for first, tag in zip(firsts, self.table_tags, strict=True)
            if column >= first
        }
        return keys | {prefix.key(count - 1) + tag: count - 1 for tag in self.snapshot_tags}

    def match(self, index: PrefixIndex, prefix: Prefix) -> Hit:
        """The longest hit."""
        count = self.longest_hit(index.blocks, prefix)
        firsts = self.first_columns(count * self._block_size)
        keys = prefix.keys(count)
        blocks = [
            [index.blocks[key + tag] for key in keys[first:]]
            for first, tag in zip(firsts, self.table_tags, strict=True)
        ]
        tags = self.snapshot_tags if count else ()
        return Hit(count, blocks, [index.blocks[keys[-1] + tag] for tag in tags])

    def snapshot_lengths(self, index: PrefixIndex, prefix: Prefix) -> list[int]:
        """Where a snapshot is missing and likely to be hit, in rising order.

        One place is where the prompt parts from cached K and V, as after a common system prompt.
        The others are its last boundaries, for the same prompt again and for a longer one.
        """
        size, length = self._block_size, len(prefix.tokens)
        parting = self._agree(index.blocks, prefix, len(self.paged))
        counts = {parting, prefix.num_findable, (length - 1) // size, length // size} - {0}
        found = _finder(index.blocks, prefix, self.snapshot_tags)
        return [count * size for count in sorted(counts) if not found(count - 1)]

    def _agree(self, cached: Container[bytes], prefix: Prefix, num_groups: int) -> int:
        """Let the first groups shorten the hit in turn, until all in a row have left it as it is.

        One pass would not do: a window that hits at some length need not hit at a shorter one.
        """
        count = prefix.num_findable
        turn = num_agreeing = 0
        while count and num_agreeing < num_groups:
            tags = self.table_tags[turn : turn + 1] or self.snapshot_tags
            hit = self.all[turn].longest_hit(_finder(cached, prefix, tags), count, self._block_size)
            num_agreeing = num_agreeing + 1 if hit == count else 1
            count, turn = hit, (turn + 1) % num_groups
        return count


def _finder(cached: Container[bytes], prefix: Prefix, tags: list[bytes]) -> Callable[[int], bool]:
    """Says whether a column is cached under all of `tags`. It runs for every block of a hit."""
    key, (first, *others) = prefix.key, tags
    if not others:
        return lambda column: key(column) + first in cached
    return lambda column: all(key(column) + tag in cached for tag in tags)
