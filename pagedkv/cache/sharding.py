"""Which rank holds which blocks of a sequence that is spread over several pools."""

from collections.abc import Hashable, Iterable

from pagedkv.cache.checks import as_integer, check_hashable
from pagedkv.cache.tables import BlockTableManager
from pagedkv.errors import InvalidArgumentError, OutOfBlocksError

NO_SLOT = -1  # `write_kv` skips it


class RoundRobinTables:
    """Deals each sequence's blocks to the ranks in turn, one `BlockTableManager` for each rank.

    Every process keeps the tables of all ranks and makes the same calls, so all agree without a
    message, on a full pool too. A rank reads its own part of a sequence from `shards[rank]`.
    Sequences start on successive ranks, so that short ones do not pile up on the first::

        block of the sequence    0  1  2  3  4
        first sequence, rank     0  1  2  0  1
        second sequence, rank    1  2  0  1  2

    A call that raises has changed nothing. Not thread-safe.
    """

    def __init__(self, shards: Iterable[BlockTableManager]) -> None:
        self.shards = tuple(shards) if isinstance(shards, Iterable) else ()
        if not self.shards or not all(isinstance(s, BlockTableManager) for s in self.shards):
            raise InvalidArgumentError("shards must hold a BlockTableManager for each rank")
        if len(set(self.shards)) < len(self.shards):
            raise InvalidArgumentError("shards holds one BlockTableManager twice")
        if len({shard.block_size for shard in self.shards}) > 1:
            raise InvalidArgumentError("shards must all have the same block_size")
        self.block_size = self.shards[0].block_size
        self._first_ranks: dict[Hashable, int] = {}
        self._num_added = 0

    def __contains__(self, seq_id: Hashable) -> bool:
        return seq_id in self._first_ranks

    def length(self, seq_id: Hashable) -> int:
        """Over all ranks."""
        return sum(shard.length(seq_id) for shard in self._in_turn(seq_id))

    def add(self, seq_id: Hashable) -> None:
        """Start an empty sequence."""
        check_hashable("seq_id", seq_id)
        if any(seq_id in shard for shard in self.shards):
            raise InvalidArgumentError(f"seq_id {seq_id!r} is already in use")
        for shard in self.shards:
            shard.add(seq_id)
        self._first_ranks[seq_id] = self._num_added % len(self.shards)
        self._num_added += 1

    def extend(self, seq_id: Hashable, num_tokens: int) -> list[list[int]]:
        """Make room for `num_tokens` more tokens, or raise `OutOfBlocksError`.

        Returns, for each rank, a slot for each token: -1 for those that another rank holds.
        """
        start = self.length(seq_id)
        end = start + as_integer("num_tokens", num_tokens)
        growth = {shard: n - shard.length(seq_id) for shard, n in self._shares(seq_id, end).items()}
        for rank, shard in enumerate(self.shards):
            if (needed := shard.num_blocks_needed(seq_id, growth[shard])) > shard.num_free_blocks:
                raise OutOfBlocksError(
                    f"rank {rank} needs {needed} blocks, but has {shard.num_free_blocks} free"
                )
        turns = self._in_turn(seq_id)
        fresh = {shard: iter(shard.extend(seq_id, growth[shard]).slots) for shard in turns}
        slots = {shard: [NO_SLOT] * (end - start) for shard in self.shards}
        for position in range(start, end):
            holder = turns[position // self.block_size % len(turns)]
            slots[holder][position - start] = next(fresh[holder])
        return list(slots.values())

    def truncate(self, seq_id: Hashable, length: int) -> None:
        """Take back the tokens from `length` on."""
        length = as_integer("length", length, high=self.length(seq_id))
        for shard, share in self._shares(seq_id, length).items():
            shard.truncate(seq_id, share)

    def free(self, seq_id: Hashable) -> None:
        """End a sequence on all ranks."""
        for shard in self._in_turn(seq_id):
            shard.free(seq_id)
        del self._first_ranks[seq_id]

    def _in_turn(self, seq_id: Hashable) -> tuple[BlockTableManager, ...]:
        """The shards, from the one that holds the sequence's first block on."""
        check_hashable("seq_id", seq_id)
        if seq_id not in self._first_ranks:
            raise InvalidArgumentError(f"seq_id {seq_id!r} is not a live sequence")
        first = self._first_ranks[seq_id]
        return self.shards[first:] + self.shards[:first]

    def _shares(self, seq_id: Hashable, length: int) -> dict[BlockTableManager, int]:
        """How many of the sequence's first `length` tokens each shard holds."""
        size = self.block_size
        rounds, rest = divmod(length, size * len(self.shards))
        return {
            shard: rounds * size + min(max(rest - turn * size, 0), size)
            for turn, shard in enumerate(self._in_turn(seq_id))
        }
