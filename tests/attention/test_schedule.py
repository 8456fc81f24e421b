"""The split schedule covers every key once, evenly, and within a workspace of fixed size."""

import collections

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("triton")

from pagedkv.attention.kernels.schedule import GRAIN, Item, Merge
from pagedkv.attention.launch.schedule import balance

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROW_COST = 64


def schedule(seq_lens, num_workers, window=None):
    """Each worker's chain of items, and the merge records."""
    items = torch.full((num_workers + len(seq_lens), 8), 2**30, dtype=torch.int32, device=DEVICE)
    merges = torch.full_like(items[:num_workers], 2**30)
    balance(items, merges, torch.tensor(seq_lens, device=DEVICE), None, window, ROW_COST, 32)
    items = [Item(*record) for record in items.tolist()]
    chains = []
    for index in range(num_workers):
        chains.append([])
        while index != -1 and items[index].row != -1:
            chains[-1].append(items[index])
            index = items[index].link
    return chains, [Merge(*record[:5]) for record in merges.tolist()]


def check(seq_lens, num_workers, window=None):
    chains, merges = schedule(seq_lens, num_workers, window)
    by_row = collections.defaultdict(list)
    for worker, chain in enumerate(chains):
        for item in chain:
            by_row[item.row].append((worker, item))
    assert sorted(by_row) == list(range(len(seq_lens)))

    slots, expected_merges = [], {}
    for row, parts in by_row.items():
        workers, items = zip(*parts, strict=True)
        first_key = max(0, seq_lens[row] - window) if window else 0
        assert [item.start for item in items] == [first_key, *(item.end for item in items[:-1])]
        assert items[-1].end == seq_lens[row]
        assert all(item.start <= item.end for item in items)
        assert all((item.start - first_key) % GRAIN.value == 0 for item in items)
        if len(items) == 1:
            assert items[0].slot == -1
            continue
        assert [item.slot - items[0].slot for item in items] == list(range(len(items)))
        slots += [item.slot for item in items]
        for rank, worker in enumerate(workers[:-1]):
            expected_merges[worker] = Merge(len(items), items[0].slot, rank, row, 1)
    assert len(set(slots)) == len(slots)
    assert set(slots) <= set(range(2 * num_workers))
    assert {w: merge for w, merge in enumerate(merges) if merge.num_parts != -1} == expected_merges
    return chains


@settings(max_examples=25)
@given(
    st.lists(st.integers(0, 40) | st.integers(0, 5000), min_size=1, max_size=12),
    st.integers(1, 7),
    st.none() | st.integers(1, 900),
)
def test_any_batch(seq_lens, num_workers, window):
    check(seq_lens, num_workers, window)


def test_many_rows_whose_keys_add_up_to_more_than_an_int32():
    check([2**20 if row % 3 else row for row in range(4096)], 3)


def test_one_long_row_among_short_ones_is_shared_evenly():
    chains = check([65536] + [512] * 63, 8)
    loads = [sum(item.end - item.start + ROW_COST for item in chain) for chain in chains]
    assert max(loads) < 1.03 * min(loads)
