"""Kernels that cut a batch's keys into work for the two split-KV stages.

An item is a range of one row's keys. Worker w starts at item w and follows the links. A row that
lies in several items is split: each leaves a partial result in a slot, and the slots of a row are
consecutive. Every cut through a row has a merge record, and the cuts of a row share its reduce.

    keys      |  row 0  | row 1 |              row 2              | row 3 |
    workers   |      0      |      1      |      2      |        3        |
    cuts                  row 1         row 2         row 2
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from pagedkv.attention.kernels.pdl import release_successor, wait_for_predecessor

RECORD_SIZE = tl.constexpr(8)
GRAIN = tl.constexpr(16)  # cuts fall on multiples of this many keys, so between small pages
NONE = tl.constexpr(-1)


class Item(NamedTuple):
    row: Any  # NONE ends a worker's chain
    start: Any
    end: Any
    slot: Any  # NONE if the row is whole, so that its result is final
    link: Any
    first_token: Any
    num_queries: Any
    seq_len: Any


class Merge(NamedTuple):
    num_parts: Any  # NONE where no row is cut
    first_slot: Any
    rank: Any  # among the row's num_parts - 1 cuts
    first_token: Any
    num_queries: Any


@triton.jit
def load_item(items: tl.tensor, index: tl.tensor) -> Item:
    at, valid = items + index * RECORD_SIZE, index != NONE
    return Item(
        tl.load(at, mask=valid, other=NONE),
        tl.load(at + 1, mask=valid),
        tl.load(at + 2, mask=valid),
        tl.load(at + 3, mask=valid),
        tl.load(at + 4, mask=valid),
        tl.load(at + 5, mask=valid),
        tl.load(at + 6, mask=valid),
        tl.load(at + 7, mask=valid),
    )


@triton.jit
def load_merge(merges: tl.tensor, index: tl.tensor) -> Merge:
    at = merges + index * RECORD_SIZE
    return Merge(tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4))


@triton.jit(
    do_not_specialize=["batch_size", "window", "row_cost", "min_keys"],
    do_not_specialize_on_alignment=["seq_lens", "query_starts"],
)
def balance_kernel(
    items: tl.tensor,
    merges: tl.tensor,
    seq_lens: tl.tensor,
    query_starts: tl.tensor,
    batch_size: tl.tensor,
    window: tl.tensor,
    row_cost: tl.tensor,
    min_keys: tl.tensor,
    MAX_QUERIES: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Give each worker an equal share of the cost: a row's keys, plus `row_cost` to start it.

    Each program writes the records of one worker.
    """
    release_successor(PDL)
    wait_for_predecessor(PDL)
    worker, num_workers = tl.program_id(0), tl.num_programs(0)

    keys_by_lane = tl.zeros([CHUNK], tl.int64)
    rows_by_lane = tl.zeros([CHUNK], tl.int32)
    for first in range(0, batch_size, CHUNK):
        rows = first + tl.arange(0, CHUNK)
        active, whole = _read_rows(seq_lens, query_starts, rows, batch_size, window, MAX_QUERIES)
        keys_by_lane += whole.end - whole.start
        rows_by_lane += active.to(tl.int32)
    total_keys, total_rows = tl.sum(keys_by_lane), tl.sum(rows_by_lane)
    total_cost = total_keys + total_rows.to(tl.int64) * row_cost
    num_busy = tl.minimum(tl.maximum(total_keys // min_keys, total_rows), num_workers)
    share = tl.maximum(tl.cdiv(total_cost, tl.maximum(num_busy, 1)), 1)
    low, high = worker * share, tl.minimum((worker + 1) * share, total_cost)

    if low >= high:
        tl.store(items + worker * RECORD_SIZE, NONE)
        tl.store(merges + worker * RECORD_SIZE, NONE)
    cost_before = tl.zeros([], tl.int64)
    rows_before = num_workers  # items that begin with their row follow the workers' first ones
    for first in range(0, batch_size, CHUNK):
        rows = first + tl.arange(0, CHUNK)
        active, whole = _read_rows(seq_lens, query_starts, rows, batch_size, window, MAX_QUERIES)
        num_keys = (whole.end - whole.start).to(tl.int64)
        cost = tl.where(active, num_keys + row_cost, 0)
        row_high = cost_before + tl.cumsum(cost)
        row_low = row_high - cost
        following = rows_before + tl.cumsum(active.to(tl.int32))
        ours = active & (row_low < high) & (row_high > low)

        first_worker = row_low // share
        num_parts = (row_high - 1) // share - first_worker + 1
        item = Item(
            rows,
            whole.start + _keys_before(low - row_low, cost, num_keys),
            whole.start + _keys_before(high - row_low, cost, num_keys),
            # The next split row starts no earlier than this one's last worker, so none overlap.
            tl.where(num_parts > 1, first_worker + worker, NONE),
            tl.where(row_high < high, following, NONE),
            whole.first_token,
            whole.num_queries,
            whole.seq_len,
        )
        _store(items, tl.where(row_low <= low, worker, following - 1), item, ours)
        merge = Merge(
            tl.where(row_high > high, num_parts, NONE),
            2 * first_worker,
            worker - first_worker,
            whole.first_token,
            whole.num_queries,
        )
        _store(merges, worker + tl.zeros_like(rows), merge, ours & (row_high >= high))
        cost_before, rows_before = tl.max(row_high), tl.max(following)


@triton.jit(
    do_not_specialize=["batch_size", "window", "max_parts", "min_keys"],
    do_not_specialize_on_alignment=["seq_lens"],
)
def cut_evenly_kernel(
    items: tl.tensor,
    merges: tl.tensor,
    seq_lens: tl.tensor,
    batch_size: tl.tensor,
    window: tl.tensor,
    max_parts: tl.tensor,
    min_keys: tl.tensor,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Cut each row by its own length alone, for `max_parts` workers that serve only that row."""
    wait_for_predecessor(PDL)
    release_successor(PDL)
    workers = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    rows, part = workers // max_parts, workers % max_parts
    active, whole = _read_rows(seq_lens, None, rows, batch_size, window, 1)
    num_keys = (whole.end - whole.start).to(tl.int64)
    num_parts = tl.maximum(tl.minimum(num_keys // min_keys, max_parts), 1)
    item = Item(
        tl.where(part < num_parts, rows, NONE),
        whole.start + _keys_before(part, num_parts, num_keys),
        whole.start + _keys_before(part + 1, num_parts, num_keys),
        tl.where(num_parts > 1, workers, NONE),
        tl.full([CHUNK], NONE, tl.int32),
        whole.first_token,
        whole.num_queries,
        whole.seq_len,
    )
    _store(items, workers, item, active)
    is_cut = part + 1 < num_parts
    merge = Merge(tl.where(is_cut, num_parts, NONE), workers - part, part, rows, whole.num_queries)
    _store(merges, workers, merge, active)


@triton.jit
def _read_rows(
    seq_lens: tl.tensor,
    query_starts: tl.tensor,
    rows: tl.tensor,
    batch_size: tl.tensor,
    window: tl.tensor,
    MAX_QUERIES: tl.constexpr,
) -> tuple[tl.tensor, Item]:
    """Which rows are for the split-KV kernel, and each as one item; the others have no keys."""
    active = rows < batch_size
    seq_len = tl.load(seq_lens + rows, mask=active, other=0).to(tl.int32)
    if query_starts is None:
        first_token, num_queries = rows, tl.full(rows.shape, 1, tl.int32)
    else:
        first_token = tl.load(query_starts + rows, mask=active, other=0).to(tl.int32)
        end_token = tl.load(query_starts + rows + 1, mask=active, other=0).to(tl.int32)
        num_queries = end_token - first_token
        active = (num_queries > 0) & (num_queries <= MAX_QUERIES)
    end = tl.where(active, tl.maximum(seq_len, 0), 0)
    start = tl.zeros_like(end)
    if window is not None:
        start = tl.maximum(end - num_queries + 1 - window, 0)
    return active, Item(rows, start, end, rows, rows, first_token, num_queries, seq_len)


@triton.jit
def _keys_before(cut: tl.tensor, whole: tl.tensor, num_keys: tl.tensor) -> tl.tensor:
    """The keys in the first `cut` / `whole` of a row."""
    grains = tl.maximum(cut, 0) * tl.cdiv(num_keys, GRAIN) // tl.maximum(whole, 1)
    return tl.where(cut >= whole, num_keys, grains * GRAIN)


@triton.jit
def _store(records: tl.tensor, index: tl.tensor, record: Item, valid: tl.tensor) -> None:
    for field in tl.static_range(len(record)):
        tl.store(records + index * RECORD_SIZE + field, record[field].to(tl.int32), mask=valid)
