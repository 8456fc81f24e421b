from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from pagedkv.cache import BlockAllocator
from pagedkv.errors import InvalidArgumentError, InvariantError, OutOfBlocksError

NUM_BLOCKS = 5
some_blocks = st.lists(st.integers(-1, NUM_BLOCKS), max_size=3)


class AllocatorMachine(RuleBasedStateMachine):
    """The model is a counter, which a refused call leaves alone."""

    def __init__(self):
        super().__init__()
        self.allocator = BlockAllocator(NUM_BLOCKS)
        self.counts = Counter()

    @rule(n=st.integers(0, NUM_BLOCKS + 1))
    def allocate(self, n):
        if n > NUM_BLOCKS - len(self.counts):
            with pytest.raises(OutOfBlocksError):
                self.allocator.allocate(n)
        else:
            blocks = self.allocator.allocate(n)
            assert len(set(blocks) - set(self.counts)) == len(blocks) == n
            self.counts.update(blocks)

    @rule(blocks=some_blocks)
    def retain(self, blocks):
        if set(blocks) <= set(self.counts):
            self.allocator.retain(blocks)
            self.counts.update(blocks)
        else:
            with pytest.raises(InvalidArgumentError, match="blocks"):
                self.allocator.retain(blocks)

    @rule(blocks=some_blocks)
    def free(self, blocks):
        if Counter(blocks) <= self.counts:
            self.allocator.free(iter(blocks))
            self.counts -= Counter(blocks)
        else:
            with pytest.raises(InvalidArgumentError, match="blocks"):
                self.allocator.free(blocks)

    @invariant()
    def matches_the_model(self):
        self.allocator.check()
        assert self.allocator.num_free == NUM_BLOCKS - len(self.counts)
        for block in range(NUM_BLOCKS):
            assert self.allocator.ref_count(block) == self.counts[block]


TestAllocator = AllocatorMachine.TestCase
TestAllocator.settings = settings(max_examples=25, stateful_step_count=30)


def test_a_double_free_within_one_call_frees_nothing():
    allocator = BlockAllocator(4)
    first, second = allocator.allocate(2)
    with pytest.raises(InvalidArgumentError, match="double free"):
        allocator.free([first, second, second])
    assert allocator.num_free == 2


@pytest.mark.parametrize("value", [-1, 1.0, True, "1", None])
def test_counts_and_ids_must_be_whole_numbers(value):
    with pytest.raises(InvalidArgumentError, match="num_blocks"):
        BlockAllocator(value)
    with pytest.raises(InvalidArgumentError, match="n must"):
        BlockAllocator(4).allocate(value)
    with pytest.raises(InvalidArgumentError, match="block must"):
        BlockAllocator(4).ref_count(value)


def test_check_notices_a_lost_block():
    allocator = BlockAllocator(4)
    allocator._blank.pop()
    with pytest.raises(InvariantError):
        allocator.check()
