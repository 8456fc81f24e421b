"""Reference counts and free lists for a pool of numbered blocks."""

from collections import Counter, OrderedDict
from collections.abc import Container, Iterable, Sequence

from pagedkv.cache.checks import as_ids, as_integer, ensure
from pagedkv.errors import InvalidArgumentError, OutOfBlocksError

MAX_NUM_BLOCKS = 2**31 - 1  # block tables are int32 on the device


class BlockAllocator:
    """Hands out the blocks `0 .. num_blocks - 1` and counts the references to each.

    A call that raises has changed nothing.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = as_integer("num_blocks", num_blocks, low=1, high=MAX_NUM_BLOCKS)
        self._ref_counts = [0] * self.num_blocks
        # A free block is in exactly one of these. Blank ones go first, from the end of the list.
        self._blank = list(reversed(range(self.num_blocks)))
        self._kept: OrderedDict[int, None] = OrderedDict()  # least recently freed first

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._kept)

    def ref_count(self, block: int) -> int:
        return self._ref_counts[as_integer("block", block, high=self.num_blocks - 1)]

    def allocate(self, n: int) -> list[int]:
        """Take `n` free blocks with one reference each, or raise `OutOfBlocksError`."""
        n = as_integer("n", n)
        if n > self.num_free:
            raise OutOfBlocksError(
                f"{n} blocks are needed, but {self.num_free} of {self.num_blocks} are free"
            )
        blocks = [
            self._blank.pop() if self._blank else self._kept.popitem(last=False)[0]
            for _ in range(n)
        ]
        for block in blocks:
            self._ref_counts[block] = 1
        return blocks

    def retain(self, blocks: Iterable[int]) -> None:
        """Add a reference to each block. All must be in use."""
        blocks = self._checked(blocks)
        for block in blocks:
            if not self._ref_counts[block]:
                raise InvalidArgumentError(f"blocks: block {block} is free and cannot be retained")
        self._acquire(blocks)

    def free(self, blocks: Iterable[int]) -> None:
        """Drop a reference to each block. A block whose last reference goes is free again."""
        blocks = self._checked(blocks)
        for block, times in Counter(blocks).items():
            if times > self._ref_counts[block]:
                raise InvalidArgumentError(f"blocks: double free of block {block}")
        self._release(blocks, keep=())

    def check(self) -> None:
        """Raise `InvariantError` unless the counts and the free lists agree."""
        ensure(min(self._ref_counts) >= 0, "a reference count is negative")
        unreferenced = [block for block, count in enumerate(self._ref_counts) if not count]
        ensure(
            sorted([*self._blank, *self._kept]) == unreferenced,
            "the free blocks are not exactly the blocks without references",
        )

    def _checked(self, blocks: Iterable[int]) -> Sequence[int]:
        ids = as_ids("blocks", blocks)
        if ids and max(ids) >= self.num_blocks:
            raise InvalidArgumentError(f"blocks: no block {max(ids)} in {self.num_blocks} blocks")
        return ids

    # The block tables call the rest directly: their ids need no checking, and they alone know
    # which free blocks still hold something useful.

    def _acquire(self, blocks: Iterable[int]) -> None:
        """Add a reference to each block, which is in use or was kept."""
        for block in blocks:
            if not self._ref_counts[block]:
                del self._kept[block]
            self._ref_counts[block] += 1

    def _release(self, blocks: Iterable[int], keep: Container[int]) -> None:
        """Drop a reference to each block. Those in `keep` are handed out as late as possible."""
        for block in blocks:
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            if block in keep:
                self._kept[block] = None
            else:
                self._blank.append(block)

    def _count_free(self, blocks: Iterable[int]) -> int:
        return sum(not self._ref_counts[block] for block in blocks)
