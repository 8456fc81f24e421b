"""Unit-test your own cache logic against the real allocator. Needs no GPU, and no torch.

The code under test here is a sliding window that gives blocks back as they go out of view.
Run this file with Python or with pytest.
"""

import unittest
from collections import deque

from pagedkv.cache import BlockAllocator, OutOfBlocksError


class SlidingWindow:
    """Holds the last `size` blocks of a sequence."""

    def __init__(self, allocator: BlockAllocator, size: int) -> None:
        self.allocator = allocator
        self.size = size
        self.blocks: deque[int] = deque()

    def advance(self) -> None:
        self.blocks += self.allocator.allocate(1)  # first, since it may be refused
        if len(self.blocks) > self.size:
            self.allocator.free([self.blocks.popleft()])

    def fork(self) -> "SlidingWindow":
        self.allocator.retain(self.blocks)
        child = SlidingWindow(self.allocator, self.size)
        child.blocks = self.blocks.copy()
        return child

    def close(self) -> None:
        self.allocator.free(self.blocks)
        self.blocks.clear()


class SlidingWindowTest(unittest.TestCase):
    def setUp(self) -> None:
        self.allocator = BlockAllocator(4)
        self.window = SlidingWindow(self.allocator, size=3)
        for _ in range(10):
            self.window.advance()

    def tearDown(self) -> None:
        self.window.close()
        self.allocator.check()
        assert self.allocator.num_free == 4, "a block leaked"

    def test_old_blocks_return(self) -> None:
        assert self.allocator.num_free == 1

    def test_a_fork_shares_blocks(self) -> None:
        child = self.window.fork()
        assert [self.allocator.ref_count(block) for block in child.blocks] == [2, 2, 2]
        child.close()

    def test_running_out_loses_nothing(self) -> None:
        child = self.window.fork()
        child.advance()
        before = self.window.blocks.copy()
        with self.assertRaises(OutOfBlocksError):  # noqa: PT027 (runs without pytest too)
            self.window.advance()
        assert self.window.blocks == before
        child.close()


if __name__ == "__main__":
    unittest.main()
