"""The plan is plain Triton, so it runs on any device."""

import pytest
import torch

from pagedkv.attention.launch import hopper_prefill
from pagedkv.gpu import runtime
from tests.attention.hopper.calls import RAGGED, paged_call

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from pagedkv.attention.kernels.hopper.plan import RECORD, Work, describe_item, find_record  # noqa: E402


@triton.jit
def list_items(plan, items, window, CONFIG: tl.constexpr):
    item = tl.program_id(0)
    work = describe_item(plan, item, find_record(plan, item, plan + RECORD), window, CONFIG)
    for field in tl.static_range(len(work)):
        tl.store(items + item * len(work) + field, work[field])


def planned(call, min_queries):
    """Every item of the call, and one more."""
    (plan, config, *_), device = hopper_prefill.plan(call, min_queries), call.q.device
    count = int(plan[0, 1]) + 1
    items = plan.new_empty(count, len(Work._fields))
    runtime.launch(list_items, (count,), device, plan, items, call.window, CONFIG=config)
    return config, [Work(*fields) for fields in items.tolist()]


@pytest.mark.parametrize("window", [None, 200])
@pytest.mark.parametrize("rows", [RAGGED, [(1, 9), (4, 70), (40, 5000)], [(2, 30)] * 20])
def test_items_cover_each_visible_key_once(device, rows, window):
    call = paged_call(rows, heads=(4, 2), dims=(8, 8), device=device, window=window)
    config, (*items, closing) = planned(call, min_queries=2)
    assert closing.num_queries == 0

    visits = torch.zeros(*call.q.shape[:2], call.capacity, dtype=torch.int8)
    for work in items:
        tokens = slice(work.token, work.token + work.num_queries)
        visits[tokens, work.head : work.head + config.pack, work.key_start : work.key_stop] += 1
    for row_visits, (queries, keys) in zip(
        visits.tensor_split(call.query_starts[1:].tolist()), rows, strict=False
    ):
        ahead = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
        visible = (ahead <= 0) & (ahead > -(window or keys))
        assert (row_visits[..., :keys].transpose(0, 1)[:, visible] == int(queries >= 2)).all()
        assert not row_visits[..., keys:].any()


def test_a_long_row_goes_first_in_parts_that_fit_the_slots(device):
    call = paged_call([(9, 100), (9, 40_000)], heads=(2, 2), dims=(8, 8), device=device)
    _, (*parts, short_0, short_1, _) = planned(call, min_queries=1)
    assert 2 < len(parts) <= runtime.hardware(device).num_sms
    assert [(work.row, work.slot) for work in parts] == [(1, slot) for slot in range(len(parts))]
    assert [(work.row, work.slot) for work in (short_0, short_1)] == [(0, -1), (0, -1)]
