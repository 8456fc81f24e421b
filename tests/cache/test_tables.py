import numpy as np
import pytest

from pagedkv.cache import BlockTableManager, Lookup
from pagedkv.errors import InvalidArgumentError, InvariantError, OutOfBlocksError

PROMPT = list(range(100, 112))  # three blocks of 4


@pytest.fixture
def tables():
    tables = BlockTableManager(8, block_size=4)
    yield tables
    tables.check()


def compute(tables, seq_id, tokens, salt=None):
    """Add a sequence, and extend and commit it over all its tokens."""
    cached = tables.add(seq_id, tokens, salt=salt)
    extension = tables.extend(seq_id, len(tokens) - cached)
    tables.commit(seq_id, tokens[cached:], start=cached)
    return extension


def cached(tables, tokens, salt=None):
    """How many of `tokens` a longer prompt would find."""
    return tables.lookup([*tokens, 0], salt=salt).num_cached_tokens


def test_slots_follow_the_block_table(tables):
    tables.add("a")
    first, second = tables.extend("a", 3), tables.extend("a", 6)
    blocks = tables.block_table("a")
    assert first.slots + second.slots == [blocks[i // 4] * 4 + i % 4 for i in range(9)]
    assert (first.first_changed, second.first_changed) == (0, 1)
    assert tables.block_table("a", start=1) == blocks[1:]


def test_a_repeated_prompt_of_whole_blocks_computes_its_last_block_in_a_new_one(tables):
    compute(tables, "a", PROMPT)
    extension = compute(tables, "b", PROMPT)
    assert len(extension.slots) == 4
    assert tables.block_table("b")[:2] == tables.block_table("a")[:2]
    assert {slot // 4 for slot in extension.slots}.isdisjoint(tables.block_table("a"))


def test_equal_blocks_after_different_prefixes_do_not_hit(tables):
    compute(tables, "a", [1, 1, 1, 1, 7, 7, 7, 7])
    compute(tables, "b", [2, 2, 2, 2])
    assert cached(tables, [2, 2, 2, 2, 7, 7, 7, 7]) == 4
    assert cached(tables, [7, 7, 7, 7]) == 0


SALTS = [None, "", b"", "None", "1", b"1", 1, "é", "\\xe9", "\ud800"]


@pytest.mark.parametrize("salt", SALTS, ids=ascii)
def test_only_the_same_salt_hits(tables, salt):
    compute(tables, "a", PROMPT, salt)
    assert [other for other in SALTS if cached(tables, PROMPT, other)] == [salt]


def test_salts_are_compared_by_value(tables):
    class Quiet(str):
        def __repr__(self):
            return "<hidden>"

    compute(tables, "a", PROMPT, Quiet("mine"))
    assert cached(tables, PROMPT, Quiet("yours")) == 0
    assert cached(tables, PROMPT, "mine") == 12


def test_blocks_are_not_found_before_they_are_committed(tables):
    tables.add("a", PROMPT)
    tables.extend("a", 12)
    assert tables.add("b", PROMPT) == 0
    tables.commit("a", PROMPT[:7], start=0)
    tables.free("a")
    assert cached(tables, PROMPT) == 4


def test_a_recycled_block_is_not_found(tables):
    compute(tables, "a", PROMPT)
    tables.free("a")
    tables.add("b")
    tables.extend("b", 32)
    tables.free("b")
    assert cached(tables, PROMPT) == 0
    assert tables.stats().num_evictions == 3


@pytest.mark.parametrize("length", [4, 6])
def test_a_truncated_block_is_not_found(tables, length):
    compute(tables, "a", PROMPT)
    tables.truncate("a", length)
    assert cached(tables, PROMPT) == 4
    assert tables.length("a") == tables.num_committed("a") == length


def test_a_block_truncated_while_shared_is_found_until_it_is_overwritten(tables):
    compute(tables, "parent", PROMPT)
    tables.fork("parent", "child")
    tables.truncate("child", 6)
    tables.free("parent")
    assert cached(tables, PROMPT) == 12
    assert tables.extend("child", 1).copies == []
    assert cached(tables, PROMPT) == 4


def test_parent_and_child_append_to_different_blocks(tables):
    compute(tables, "parent", PROMPT[:6])
    shared = tables.block_table("parent")[1]
    tables.fork("parent", "child")
    assert tables.num_blocks_needed("child", 1) == 1
    child, parent = tables.extend("child", 1), tables.extend("parent", 1)
    copy = tables.block_table("child")[1]
    assert (child.copies, child.slots, child.first_changed) == ([(shared, copy)], [copy * 4 + 2], 1)
    assert (parent.copies, parent.slots, parent.first_changed) == ([], [shared * 4 + 2], 2)
    assert copy != shared


def test_eviction_takes_blank_blocks_then_the_oldest_tail(tables):
    old, new = PROMPT, [token + 50 for token in PROMPT]
    for tokens in (old, new):
        compute(tables, "a", tokens)
        tables.free("a")
    tables.add("b")
    left = []
    for _ in range(8):
        tables.extend("b", 4)
        left.append((cached(tables, new), cached(tables, old)))  # lookups refresh nothing
    assert left == [(12, 12), (12, 12), (12, 8), (12, 4), (12, 0), (8, 0), (4, 0), (0, 0)]


@pytest.fixture
def twins(tables):
    """Two sequences that computed the same two blocks side by side."""
    for seq_id in "ab":
        tables.add(seq_id)
        tables.extend(seq_id, 8)
        tables.commit(seq_id, PROMPT[:8], start=0)
    return tables


@pytest.mark.parametrize(("leaves", "stays"), ["ab", "ba"])
@pytest.mark.parametrize("leave", [BlockTableManager.free, lambda t, name: t.truncate(name, 0)])
def test_a_prefix_is_found_while_any_copy_is_held(twins, leave, leaves, stays):
    leave(twins, leaves)
    compute(twins, "filler", [0] * 24)
    assert twins.add("c", PROMPT) == 8
    assert twins.block_table("c") == twins.block_table(stays)
    assert twins.stats().num_evictions == 0


def test_only_one_copy_of_a_prefix_is_kept(twins):
    twins.free("a")
    twins.free("b")
    compute(twins, "filler", [0] * 24)
    assert cached(twins, PROMPT) == 8


def test_a_hit_makes_blocks_recent(tables):
    old, new = PROMPT[:5], [token + 50 for token in PROMPT[:5]]
    for tokens in (old, new, old):
        compute(tables, "a", tokens)
        tables.free("a")
    compute(tables, "b", [0] * 28)
    assert (cached(tables, old), cached(tables, new)) == (4, 0)


def test_lookup_counts_cached_blocks_that_nobody_holds(tables):
    compute(tables, "a", PROMPT)
    assert tables.lookup(PROMPT) == Lookup(num_cached_tokens=8, num_blocks_needed=1)
    tables.free("a")
    assert tables.lookup(PROMPT) == Lookup(num_cached_tokens=8, num_blocks_needed=3)
    assert tables.num_free_blocks == 8


def test_a_sequence_older_than_a_reset_publishes_nothing(tables):
    compute(tables, "old", PROMPT[:4])
    tables.reset_prefix_cache()
    assert cached(tables, PROMPT) == 0
    compute(tables, "new", PROMPT[:4])
    tables.extend("old", 4)
    tables.commit("old", PROMPT[4:8], start=4)
    assert cached(tables, PROMPT) == 4


def test_stats_count_hits(tables):
    compute(tables, "a", PROMPT)
    compute(tables, "b", PROMPT)
    stats = tables.stats()
    assert (stats.num_queried_tokens, stats.num_hit_tokens) == (24, 8)
    assert (stats.num_sequences, stats.num_free_blocks, stats.num_cached_blocks) == (2, 4, 3)


@pytest.mark.parametrize("convert", [tuple, bytes, iter, np.array])
def test_tokens_may_come_in_any_container(tables, convert):
    compute(tables, "a", PROMPT)
    assert tables.add(("b", 1), convert(PROMPT)) == 8


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda tables: tables.add("a"), "seq_id"),
        (lambda tables: tables.add([]), "seq_id"),
        (lambda tables: tables.add("b", [1, -1]), "token_ids"),
        (lambda tables: tables.add("b", [2**64]), "token_ids"),
        (lambda tables: tables.add("b", "text"), "token_ids"),
        (lambda tables: tables.add("b", PROMPT, salt=1.5), "salt"),
        (lambda tables: tables.extend("b", 1), "seq_id"),
        (lambda tables: tables.extend("a", -1), "num_tokens"),
        (lambda tables: tables.commit("a", [1], start=5), "start"),
        (lambda tables: tables.commit("a", [1], start=7), "start"),
        (lambda tables: tables.commit("a", [1, 2, 3], start=6), "token_ids"),
        (lambda tables: tables.commit("a", [1, 2.0], start=6), "token_ids"),
        (lambda tables: tables.fork("b", "c"), "parent_id"),
        (lambda tables: tables.fork("a", "a"), "child_id"),
        (lambda tables: tables.truncate("a", 9), "length"),
        (lambda tables: tables.truncate("a", -1), "length"),
        (lambda tables: tables.free("b"), "seq_id"),
        (lambda tables: BlockTableManager(4, block_size=0), "block_size"),
    ],
)
def test_a_refused_call_names_the_argument_and_changes_nothing(tables, call, name):
    compute(tables, "a", PROMPT[:6])
    tables.extend("a", 2)
    before = tables.stats()
    with pytest.raises(InvalidArgumentError, match=name):
        call(tables)
    assert (tables.stats(), tables.length("a"), tables.num_committed("a")) == (before, 8, 6)


def test_a_huge_extension_is_refused_at_once(tables):
    tables.add("a")
    with pytest.raises(OutOfBlocksError):
        tables.extend("a", 10**15)


def test_check_notices_a_leak():
    tables = BlockTableManager(4)
    tables._allocator.allocate(1)
    with pytest.raises(InvariantError, match="reference counts"):
        tables.check()
