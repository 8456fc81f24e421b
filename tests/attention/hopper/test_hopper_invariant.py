"""What `batch_invariant` adds to the Hopper kernel in plain Triton, which runs on any device."""

import pytest
import torch

from pagedkv.gpu import runtime
from tests.attention.hopper.calls import paged_call

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from pagedkv.attention.kernels.hopper.fence import Steps, fenced_corner  # noqa: E402
from pagedkv.attention.kernels.hopper.plan import (  # noqa: E402
    Work,
    describe_decode,
    describe_item,
    record_of_short_row,
)
from pagedkv.attention.launch import hopper_prefill, invariant, tma  # noqa: E402
from tests.attention.hopper.test_hopper_plan import list_items  # noqa: E402


@triton.jit
def store_corner(out, block_steps, token_steps, block, offset, PIECE: tl.constexpr):
    corner = fenced_corner(Steps(block_steps, token_steps), block, offset, PIECE)
    for axis in tl.static_range(3):
        tl.store(out + axis, corner[axis])


@triton.jit
def list_short_rows(plan, items, window, CONFIG: tl.constexpr):
    item = tl.program_id(0)
    work = describe_item(plan, item, record_of_short_row(plan, item, CONFIG), window, CONFIG)
    for field in tl.static_range(len(work)):
        tl.store(items + item * len(work) + field, work[field])


@triton.jit
def list_unplanned(seq_lens, items, window, CONFIG: tl.constexpr):
    item = tl.program_id(0)
    work = describe_decode(seq_lens, item, item >= 0, window, CONFIG)
    for field in tl.static_range(len(work)):
        tl.store(items + item * len(work) + field, work[field])


def among_other_layers(cache):
    """Its block stride is no multiple of its token stride."""
    size = cache[0].numel()
    return cache.new_zeros(len(cache), size + 64)[:, :size].view(cache.shape)


@pytest.mark.parametrize("is_uneven", [False, True])
@pytest.mark.parametrize(
    ("block", "first", "count"), [(0, 0, 1), (0, 0, 16), (2, 16, 5), (0, 0, 0)]
)
def test_a_fenced_copy_has_the_keys_first_and_nothing_else(device, block, first, count, is_uneven):
    cache = torch.zeros(3, 2, 4, 32, 64, dtype=torch.float16)[:, 1].transpose(1, 2)
    if is_uneven:
        cache = among_other_layers(cache.contiguous())
    assert tma.can_fence(cache)
    source, corner = tma.describe_fenced(cache, 16), torch.zeros(3, dtype=torch.int32).to(device)
    place = *tma.fence_steps(cache), block, first - (16 - count)
    runtime.launch(store_corner, (1,), device, corner, *place, PIECE=16)
    found = []
    for row in range(16):
        index = [*corner.tolist(), 3, 0]
        index[2] += row
        if all(0 <= i < size for i, size in zip(index, source.shape, strict=True)):
            distance = 2 * sum(i * step for i, step in zip(index, source.strides, strict=True))
            found.append((row, (cache.data_ptr() + distance) % 2**64))
    assert found == [(row, cache[block, first + row, 3].data_ptr()) for row in range(count)]


def test_a_draft_model_in_the_same_blocks_does_not_change_the_kernel(device):
    """Its layers make the distance between blocks any multiple of 128 bytes."""
    call = paged_call([(1, 20)], heads=(6, 3), dims=(64, 64), device=device, batch_invariant=True)
    beside = among_other_layers(call.k_cache)
    assert hopper_prefill.supports(call)
    assert hopper_prefill.supports(call._replace(k_cache=beside, v_cache=beside))


def launched_items(call, monkeypatch):
    """The items of each launch of the kernel."""
    launches = []

    def attend(call, planned):
        records, config, device = planned.records, planned.config, call.q.device
        count = planned.programs if records is None else int(records[0, 1])
        items = call.seq_lens.new_empty(count, len(Work._fields))
        kernel, source = list_short_rows if config.consumers == 1 else list_items, records
        if records is None:
            kernel, source = list_unplanned, call.seq_lens
        runtime.launch(kernel, (count,), device, source, items, call.window, CONFIG=config)
        launches.append(sorted(Work(*fields) for fields in items.tolist()))

    monkeypatch.setattr(hopper_prefill, "attend", attend)
    monkeypatch.setattr(invariant, "_compiled", {invariant.arguments.compile_key(call)})
    invariant.attend(call._replace(batch_invariant=True), hopper=True)
    return launches


@pytest.mark.parametrize("repeats", [1, 24])
def test_decode_has_the_same_items_with_and_without_a_plan(device, repeats, monkeypatch):
    repeats = min(repeats, runtime.hardware(device).num_sms // 4)
    lengths = [3000, 0, 17] * repeats
    call = paged_call([(1, n) for n in lengths], heads=(4, 2), dims=(8, 8), device=device)
    call = call._replace(q=call.q[:-5], query_starts=None, window=2500)
    assert launched_items(call, monkeypatch) == [
        [
            Work(row, head, row, 1, length - 1, max(length - 2500, 0), length, -1)
            for row, length in enumerate(lengths)
            for head in (0, 2)
        ]
    ]


def test_each_row_goes_whole_to_one_of_two_launches(device, monkeypatch):
    rows = [(1, 9000), (33, 9000), (0, 5), (32, 40)]
    call = paged_call(rows, heads=(2, 1), dims=(8, 8), device=device)
    short, long = launched_items(call, monkeypatch)
    assert short == [Work(0, 0, 0, 1, 8999, 0, 9000, -1), Work(3, 0, 34, 32, 8, 0, 40, -1)]
    assert long == [Work(1, 0, 1, 33, 8967, 0, 9000, -1)]
