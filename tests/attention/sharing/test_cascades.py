"""Which cascades a plan forms, and that its schedule covers every key once within the workspace."""

import bisect
import collections
import random

import pytest
import torch

from pagedkv.attention import DecodePlan
from pagedkv.attention.kernels.prefixes.find import LEVELS
from pagedkv.attention.kernels.schedule import Item, Merge
from pagedkv.attention.tiles import prefixes as tiles
from pagedkv.errors import InvalidArgumentError
from tests.attention.sharing.families import found_cascades, random_rows

LLAMA = {"num_heads": 32, "num_kv_heads": 8, "head_dim": 128, "dtype": torch.bfloat16}
ONE_KV_HEAD = LLAMA | {"num_kv_heads": 1}  # many workers, and cascades of four


def planned(device, rows, shape=LLAMA, **options):
    """A plan that is updated for `rows` as `make_family` takes them, and their tables."""
    width = max(length for length, _, _ in rows) // 16 + 1
    tables = torch.arange(len(rows) * width, device=device).view(len(rows), width)
    for row, (_, parent, num_keys) in enumerate(rows):
        tables[row, : num_keys // 16] = tables[parent, : num_keys // 16]
    plan = DecodePlan(
        max_batch_size=len(rows), max_seq_len=16 * width, block_size=16, device=device,
        **{"share_prefixes": True} | shape | options,
    )  # fmt: skip
    plan.update(tables, torch.tensor([length for length, _, _ in rows], device=device))
    return plan, tables


def chained(records, num_workers):
    items = [Item(*record) for record in records.tolist()]
    for index in range(num_workers):
        while index != -1 and items[index].row != -1:
            yield items[index]
            index = items[index].link


def parts_by_row(workspace):
    """Each row's shared and own parts, as (slot, start, end, the row whose table is read)."""
    cascades = workspace.cascades
    shared, own = collections.defaultdict(list), collections.defaultdict(list)
    for item in chained(cascades.items, len(cascades.items) - len(cascades.segments)):
        for segment in cascades.members[item.first_token, : item.num_queries].tolist():
            slot = int(cascades.first_slots[segment]) + item.slot
            start = min(max(item.start, int(cascades.segments[segment, 2])), item.end)
            bisect.insort(shared[segment // LEVELS.value], (slot, start, item.end, item.row))
    for item in chained(workspace.items, len(workspace.merges)):
        own[item.row].append((item.slot, item.start, item.end, item.row))
    return shared, own


def run_of(parts):
    """The number of some parts, whose slots must be consecutive, and the first slot."""
    slots = [slot for slot, *_ in parts]
    assert slots == list(range(slots[0], slots[0] + len(slots)))
    return [len(slots), slots[0]]


@pytest.mark.usefixtures("eager_to_cascade")
@pytest.mark.parametrize(("seed", "window"), [(0, None), (1, None), (3, 900)])
def test_every_key_is_read_once_and_every_part_is_merged(device, seed, window):
    rows = random_rows(random.Random(seed), 11, 1500)
    plan, tables = planned(device, rows, ONE_KV_HEAD, window=window)
    workspace, cascades = plan._workspace, plan._workspace.cascades
    shared, own = parts_by_row(workspace)
    boundaries = [Merge(*record[:5]) for record in workspace.merges.tolist() if record[0] != -1]
    assert shared
    for row, (length, _, _) in enumerate(rows):
        keys = []
        for _, start, end, source in shared[row] + own[row]:
            keys += range(start, end)
            columns = torch.arange(start, end) // 16
            assert torch.equal(tables[source, columns], tables[row, columns])
        assert keys == list(range(length))[-(window or length) :]

        row_parts, row_boundaries = (
            cascades.row_parts[row, :4].tolist(),
            [x for x in boundaries if x[3] == row],
        )
        count, first = run_of(own[row])
        if shared[row]:
            assert (row_parts, row_boundaries) == ([*run_of(shared[row]), count, first], [])
        else:
            assert row_parts[0] == -1
            assert row_boundaries == [(count, first, rank, row, 1) for rank in range(count - 1)]
        assert (first == -1) == (count == 1 and not shared[row])
    for parts, buffer in [(shared, cascades.partial_out), (own, workspace.partial_out)]:
        slots = [slot for each in parts.values() for slot, *_ in each if slot != -1]
        assert len(set(slots)) == len(slots)
        assert set(slots) <= set(range(len(buffer)))


def test_only_what_pays_is_cascaded(device):
    header, prompt = (3000, 0, 16), (8300, 1, 8192)
    rows = [(3000, 0, 0), (8200, 0, 16), prompt, header, prompt, prompt]
    assert found_cascades(planned(device, rows)[0]) == [(0, 8192, [1, 2, 4, 5])]
    too_little = [(9000, 0, 0), *[(600, 0, 512)] * 3]
    assert found_cascades(planned(device, too_little)[0]) == []


def test_batches_that_cannot_gain_or_are_too_large_are_not_searched(device, monkeypatch):
    rows = [(8300, 0, 0), *[(8300, 0, 8192)] * 3]
    assert planned(device, rows, LLAMA | {"num_heads": 1024})[0]._workspace.cascades is None
    assert planned(device, rows, window=128)[0]._workspace.cascades is None
    monkeypatch.setattr(tiles, "MAX_ROWS", 2)
    assert planned(device, [(2**14, 0, 0)] * 3)[0]._workspace.cascades is None


def test_share_prefixes_must_be_a_bool(device):
    with pytest.raises(InvalidArgumentError, match="share_prefixes"):
        planned(device, [(1, 0, 0)], share_prefixes="no")
