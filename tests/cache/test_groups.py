"""Windows and recurrent state in the block tables."""

import random

import pytest

from pagedkv.cache import NO_BLOCK, BlockTableManager, ChunkedWindow, Full, Recurrent, SlidingWindow
from pagedkv.errors import InvalidArgumentError
from tests.cache.kinds import MIXES, seen

TEXT = list(range(40))


def compute(tables, seq_id, end, *, save=False):
    start = tables.length(seq_id)
    assert tables.reserve(seq_id, end)
    if save:
        assert tables.reserve_snapshot(seq_id, end)
    tables.commit(seq_id, TEXT[start:end], start=start)


def test_a_window_gives_back_only_what_uncommitted_tokens_do_not_read():
    tables = BlockTableManager(10, 4, groups=[Full(), SlidingWindow(5)])
    tables.add("a")
    assert tables.reserve("a", 20) == (0, [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]], [])
    assert tables.reserve("a", 21) is None
    assert tables.release("a") == 0
    tables.commit("a", TEXT[:11], start=0)
    assert tables.release("a") == 1  # token 11 sees token 7
    tables.commit("a", TEXT[11:12], start=11)
    assert tables.release("a") == 1
    assert tables.block_table("a", group=1) == [NO_BLOCK, NO_BLOCK, 7, 8, 9]
    assert tables.reserve("a", 21).first_changed == 5
    tables.check()


def test_a_hit_needs_only_the_blocks_that_the_window_sees():
    tables = BlockTableManager(4, 4, groups=[SlidingWindow(5)])
    tables.add("a")
    for end in range(4, 37, 4):
        compute(tables, "a", end)
        tables.release("a")
    assert tables.lookup(TEXT[:9]).num_cached_tokens == 0  # long evicted
    assert tables.add("b", TEXT) == 36
    assert tables.block_table("b") == tables.block_table("a")


@pytest.mark.parametrize("groups", MIXES, ids=str)
def test_the_hit_is_the_longest_that_every_group_can_serve(groups):
    for seed in range(30):
        rng, tables = random.Random(seed), BlockTableManager(200, 2, groups=groups)
        tables.add("a")
        saved = {end for end in range(2, 41, 2) if tables.has_state and rng.random() < 0.5}
        for end in range(2, 41, 2):
            compute(tables, "a", end, save=end in saved)
        lost = {(rng.randrange(tables.num_tables), rng.randrange(20)) for _ in range(seed % 9)}
        for group, column in lost:
            tables._index.forget(tables.block_table("a", group=group)[column])
        possible = [
            end
            for end in (saved - {40} if tables.has_state else range(2, 40, 2))
            if not any(
                column in {at // 2 for at in (end - 1, *seen(groups[group], end, end))}
                for group, column in lost
            )
        ]
        assert tables.lookup(TEXT).num_cached_tokens == max(possible, default=0)


def test_a_snapshot_is_found_once_committed_and_held_until_it_is_read():
    tables = BlockTableManager(12, 4, groups=[Full(), Recurrent(3)])
    assert tables.snapshot_lengths(TEXT[:12]) == [8, 12]
    tables.add("a")
    tables.reserve("a", 12)
    snapshot = tables.reserve_snapshot("a", 8)
    tables.commit("a", TEXT[:7], start=0)
    assert (tables.lookup(TEXT).num_cached_tokens, tables.num_free_blocks) == (0, 6)
    tables.commit("a", TEXT[7:12], start=7)
    assert (tables.add("b", TEXT[:10]), tables.snapshot_to_load("b")) == (8, snapshot)
    assert tables.num_free_blocks == 6
    compute(tables, "b", 9)
    assert (tables.snapshot_to_load("b"), tables.num_free_blocks) == ([], 8)
    assert tables.snapshot_lengths(TEXT[:10]) == []
    assert tables.snapshot_lengths([*TEXT[:5], *[0] * 9]) == [4, 12]  # it parts from "a" after 4
    tables.check()


def test_a_snapshot_that_is_taken_back_or_has_no_room_is_not_found():
    tables = BlockTableManager(5, 4, groups=[Full(), Recurrent(2)])
    tables.add("a")
    tables.reserve("a", 8)
    assert tables.reserve_snapshot("a", 8)
    assert tables.reserve_snapshot("a", 4) is None
    tables.truncate("a", 0)
    assert tables.num_free_blocks == 5
    compute(tables, "a", 8)
    assert tables.lookup(TEXT[:9]).num_cached_tokens == 0


@pytest.mark.parametrize(
    ("groups", "num_blocks", "max_length"),
    [
        ([Full()], 5, 20),
        ([Full(), Full(), Recurrent(9)], 5, 8),
        ([SlidingWindow(9)], 3, None),
        ([SlidingWindow(10)], 3, 12),
        ([Full(), SlidingWindow(5)], 10, 32),
        ([Full(), ChunkedWindow(8)], 1, 0),
    ],
)
def test_the_longest_sequence(groups, num_blocks, max_length):
    assert BlockTableManager(num_blocks, 4, groups=groups).max_length == max_length


@pytest.mark.parametrize(
    ("call", "fault"),
    [
        (lambda _: BlockTableManager(4, groups=[]), "groups"),
        (lambda _: BlockTableManager(4, groups=[16]), "groups"),
        (lambda _: BlockTableManager(4, groups=[Recurrent()]), "follows the others"),
        (lambda _: BlockTableManager(4, groups=[Recurrent(), Full()]), "follows the others"),
        (lambda _: SlidingWindow(0), "size"),
        (lambda _: ChunkedWindow(1.5), "size"),
        (lambda _: Recurrent(0), "num_blocks"),
        (lambda tables: tables.block_table("a", group=1), "group"),
        (lambda tables: tables.slots("a", 3, 9), "start"),
        (lambda tables: tables.reserve("a", 11), "length"),
        (lambda tables: tables.lookup(TEXT, ahead=0), "ahead"),
        (lambda tables: tables.truncate("a", 4), "released"),
        (lambda tables: tables.truncate("a", 7), "recurrent state"),
        (lambda tables: tables.reserve_snapshot("a", 8), "length"),
        (lambda tables: tables.reserve_snapshot("a", 10), "block boundary"),
        (lambda tables: tables.reserve_snapshot("a", 16), "length"),
    ],
)
def test_bad_input_changes_nothing(call, fault):
    tables = BlockTableManager(8, 4, groups=[SlidingWindow(3), Recurrent()])
    tables.add("a")
    compute(tables, "a", 8)
    tables.release("a")
    tables.reserve("a", 12)
    before = tables.stats()
    with pytest.raises(InvalidArgumentError, match=fault):
        call(tables)
    assert tables.stats() == before
    tables.check()
