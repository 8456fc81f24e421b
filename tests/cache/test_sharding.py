import pytest
from hypothesis import given
from hypothesis import strategies as st

from pagedkv.cache import BlockTableManager, OutOfBlocksError, RoundRobinTables
from pagedkv.errors import InvalidArgumentError


def make_tables(pools, block_size=2):
    return RoundRobinTables(BlockTableManager(size, block_size) for size in pools)


def snapshot(tables, seq_ids):
    return [[(s.block_table(i), s.length(i)) for i in seq_ids] for s in tables.shards]


def test_blocks_go_to_the_ranks_in_turn_and_sequences_start_on_successive_ranks():
    tables = make_tables([4, 4, 4])
    tables.add("a")
    tables.add("b")
    assert tables.extend("a", 7) == [
        [0, 1, -1, -1, -1, -1, 2],
        [-1, -1, 0, 1, -1, -1, -1],
        [-1, -1, -1, -1, 0, 1, -1],
    ]
    assert tables.extend("b", 1) == [[-1], [2], [-1]]
    assert tables.extend("a", 2) == [[3, -1], [-1, 4], [-1, -1]]
    assert [shard.length("a") for shard in tables.shards] == [4, 3, 2]


@given(
    pools=st.lists(st.integers(1, 6), min_size=1, max_size=4),
    block_size=st.integers(1, 3),
    changes=st.lists(st.tuples(st.integers(0, 2), st.integers(-6, 9)), max_size=20),
)
def test_the_ranks_hold_each_token_once_and_a_full_rank_changes_nothing(pools, block_size, changes):
    tables, memory, tokens = make_tables(pools, block_size), {}, {i: [] for i in range(3)}
    for seq_id in tokens:
        tables.add(seq_id)
    for step, (seq_id, change) in enumerate(changes):
        before = snapshot(tables, tokens)
        if change < 0:
            del tokens[seq_id][change:]
            tables.truncate(seq_id, len(tokens[seq_id]))
        else:
            try:
                slots = tables.extend(seq_id, change)
            except OutOfBlocksError:
                assert snapshot(tables, tokens) == before
                continue
            tokens[seq_id] += [(step, index) for index in range(change)]
            for rank, ours in enumerate(slots):
                memory |= {(rank, slot): (step, index) for index, slot in enumerate(ours)}
        for seq_id, expected in tokens.items():
            held = [
                memory[
                    rank,
                    shard.block_table(seq_id)[key // block_size] * block_size + key % block_size,
                ]
                for rank, shard in enumerate(tables.shards)
                for key in range(shard.length(seq_id))
            ]
            lengths = [shard.length(seq_id) for shard in tables.shards]
            assert sorted(held) == expected
            assert tables.length(seq_id) == len(expected)
            assert max(lengths) - min(lengths) <= block_size
    for seq_id in tokens:
        tables.free(seq_id)
        assert seq_id not in tables
    assert [shard.num_free_blocks for shard in tables.shards] == pools


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("add", ["a"]),
        ("add", [[]]),
        ("extend", ["b", 1]),
        ("extend", ["a", -1]),
        ("extend", ["a", 1.0]),
        ("truncate", ["a", 4]),
        ("free", [[]]),
    ],
)
def test_a_bad_call_changes_nothing(method, arguments):
    tables = make_tables([2, 2])
    tables.add("a")
    tables.extend("a", 3)
    before = snapshot(tables, "a")
    with pytest.raises(InvalidArgumentError):
        getattr(tables, method)(*arguments)
    assert snapshot(tables, "a") == before


def test_shards_must_be_distinct_managers_of_one_block_size():
    one = BlockTableManager(2, 4)
    for shards in ([], one, [one, None], [one, one], [one, BlockTableManager(2, 8)]):
        with pytest.raises(InvalidArgumentError, match="shards"):
            RoundRobinTables(shards)
