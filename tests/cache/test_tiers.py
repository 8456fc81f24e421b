"""The bookkeeping of tiers, pins and events, which needs no tensors."""

import pytest

from pagedkv.cache import BlockTableManager, EventLog, Pins, block_hashes
from tests.cache import random_tiers
from tests.test_layout import run_without


@pytest.mark.parametrize(
    ("num_operations", "first_seed"), [(8_000, 0), pytest.param(30_000, 20, marks=pytest.mark.slow)]
)
def test_random_operations_lose_no_block_and_serve_no_wrong_one(num_operations, first_seed):
    counts = random_tiers.run(num_operations, first_seed)
    assert counts["operations"] == num_operations
    hard = "tokens from the host", "tokens from the store", "store errors", "displaced pins"
    assert all(counts[name] for name in hard), "the runs no longer reach the hard paths"


def test_it_needs_no_library():
    program = "from tests.cache import random_tiers; random_tiers.run(400)"
    run_without(["torch", "triton", "numpy", "transformers", "safetensors"], program)


def compute(tables, token_ids):
    start = tables.add("a", token_ids)
    tables.reserve("a", len(token_ids))
    tables.commit("a", token_ids[start:], start=start)
    tables.free("a")


def test_a_pin_on_the_tables_keeps_what_is_cached():
    tables = BlockTableManager(6, block_size=2)
    pins = Pins(tables)
    compute(tables, [1, 2, 3, 4])
    with pins.pin([1, 2, 3, 4, 5, 6, 7]) as pin:
        compute(tables, [9] * 8)
        assert pin.num_tokens == tables.lookup([1, 2, 3, 4, 5]).num_cached_tokens == 4
    assert tables.num_free_blocks == 6
    tables.check()


def test_a_reader_who_falls_behind_gets_the_whole_picture():
    tables = BlockTableManager(2, block_size=2)
    events = EventLog(tables, max_events=3)
    for token in range(50):
        compute(tables, [token] * 4)
    assert events._events is None  # nothing piles up
    cleared, *stored = events.take()
    assert cleared == ("cleared", "device", None, 0)
    assert stored == [("stored", "device", each, 0) for each in block_hashes([49] * 4, 2)]
    compute(tables, [0, 0])
    assert [event.kind for event in events.take()] == ["removed", "stored"]
