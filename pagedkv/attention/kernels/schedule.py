"""Kernels that split a batch's keys into work for the two split-KV stages.

An item is a range of one row's keys. Worker w starts at item w and follows the links. A row that
lies in several items is split: each leaves a partial result in a slot, and the slots of a row are
consecutive. Each boundary between two parts has a merge record, and a row's share its reduce.

    keys      |  row 0  | row 1 |              row 2              | row 3 |
    workers   |      0      |      1      |      2      |        3        |
    boundaries            row 1         row 2         row 2
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from pagedkv.gpu.pdl import release_successor, wait_for_predecessor

RECORD_SIZE = tl.constexpr(8)
GRAIN = tl.constexpr(16)  # boundaries fall on multiples of this many keys, so between small pages
NONE = tl.constexpr(-1)
ANY_QUERIES = tl.constexpr(2**31 - 1)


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
    num_parts: Any  # NONE where no row is split
    first_slot: Any
    rank: Any  # among the row's num_parts - 1 boundaries
    first_token: Any
    num_queries: Any


class LoneRow(NamedTuple):
    """A batch of one row needs no schedule: it is split evenly."""

    seq_lens: Any
    query_starts: Any
    window: Any
    workers: Any  # 0 if the batch has a schedule
    min_keys: Any


class Share(NamedTuple):
    """This worker's stretch of the line on which the costs of all rows lie end to end."""

    size: Any  # of every worker's
    low: Any
    high: Any


class Spread(NamedTuple):
    """Each row's stretch of that line, and the workers whose shares it meets."""

    active: Any
    low: Any
    high: Any
    following: Any  # the index of the item that begins with the next row
    first_worker: Any
    num_parts: Any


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
    do_not_specialize=["batch_size", "window", "row_cost", "min_keys", "max_queries"],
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
    max_queries: tl.tensor,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Give each worker an equal share of the cost: a row's keys, plus `row_cost` to start it.

    Each program writes the records of one worker. The lengths are the same in every layer, so it
    works on them while the kernel before is still running, and starts over if that changed any.
    """
    release_successor(PDL)
    rows = tl.arange(0, CHUNK)
    active, guess = read_rows(seq_lens, query_starts, rows, batch_size, window, max_queries, PDL)
    share = _divide(guess.end - guess.start, active, row_cost, min_keys)
    spread = spread_rows(guess, active, share, 0, tl.num_programs(0), row_cost)
    wait_for_predecessor(PDL)
    _, whole = read_rows(seq_lens, query_starts, rows, batch_size, window, max_queries)
    changes = (whole.seq_len ^ guess.seq_len) | (whole.num_queries ^ guess.num_queries)
    if (tl.max(changes.to(tl.uint32)) == 0) & (batch_size <= CHUNK):
        _mark_if_idle(items, merges, share)
        _store_rows(items, merges, whole, spread, share)
    else:
        _balance_in_chunks(
            items, merges, seq_lens, query_starts, batch_size, window, row_cost, min_keys,
            max_queries, CHUNK,
        )  # fmt: skip


@triton.jit(
    do_not_specialize=["batch_size", "window", "max_parts", "min_keys"],
    do_not_specialize_on_alignment=["seq_lens"],
)
def split_evenly_kernel(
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
    """Split each row by its own length alone, for `max_parts` workers that serve only it."""
    wait_for_predecessor(PDL)
    release_successor(PDL)
    workers = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    rows, part = workers // max_parts, workers % max_parts
    active, whole = read_rows(seq_lens, None, rows, batch_size, window, 1)
    item, merge = _even_part(whole, part, workers, max_parts, min_keys)
    store_records(items, workers, item, active)
    store_records(merges, workers, merge, active)


@triton.jit
def split_lone_row(row: LoneRow, worker: tl.tensor, EARLY: tl.constexpr = False) -> tl.tuple:
    """A worker's item and merge record, which cost less to work out than to wait for."""
    seq_lens, query_starts, window, workers, min_keys = row
    _, whole = read_rows(seq_lens, query_starts, 0 * worker, 1, window, ANY_QUERIES, EARLY)
    return _even_part(whole, worker, worker, workers, min_keys)


@triton.jit
def _even_part(
    whole: Item, part: tl.tensor, slot: tl.tensor, max_parts: tl.tensor, min_keys: tl.tensor
) -> tuple[Item, Merge]:
    num_keys = whole.end - whole.start
    num_parts = tl.maximum(tl.minimum(num_keys // min_keys, max_parts), 1)
    item = Item(
        tl.where(part < num_parts, whole.row, NONE),
        whole.start + _keys_before(part, num_parts, num_keys.to(tl.int64), GRAIN).to(tl.int32),
        whole.start + _keys_before(part + 1, num_parts, num_keys.to(tl.int64), GRAIN).to(tl.int32),
        tl.where(num_parts > 1, slot, NONE),
        0 * part + NONE,
        whole.first_token,
        whole.num_queries,
        whole.seq_len,
    )
    merged = tl.where(part + 1 < num_parts, num_parts, NONE)
    return item, Merge(merged, slot - part, part, whole.first_token, whole.num_queries)


@triton.jit
def read_rows(
    seq_lens: tl.tensor,
    query_starts: tl.tensor,
    rows: tl.tensor,
    batch_size: tl.tensor,
    window: tl.tensor,
    max_queries: tl.tensor,
    EARLY: tl.constexpr = False,
) -> tuple[tl.tensor, Item]:
    """Which rows are for the split-KV kernel, and each as one item; the others have no keys.

    What is read EARLY may be stale, so it is kept out of L1, where a later read would find it.
    """
    active = rows < batch_size
    seq_len = tl.load(seq_lens + rows, mask=active, other=0, volatile=EARLY).to(tl.int32)
    if query_starts is None:
        first_token, num_queries = rows, 0 * rows + 1
    else:
        starts = query_starts + rows
        first_token = tl.load(starts, mask=active, other=0, volatile=EARLY).to(tl.int32)
        end_token = tl.load(starts + 1, mask=active, other=0, volatile=EARLY).to(tl.int32)
        num_queries = end_token - first_token
        active = (num_queries > 0) & (num_queries <= max_queries)
    start, end = key_range(tl.where(active, seq_len, 0), num_queries, window)
    return active, Item(rows, start, end, rows, rows, first_token, num_queries, seq_len)


@triton.jit
def key_range(seq_len: tl.tensor, num_queries: tl.tensor, window: tl.tensor) -> tl.tuple:
    """The first key that any of a row's queries sees, and the end of its keys."""
    end = tl.maximum(seq_len, 0)
    start = 0 * end
    if window is not None:
        start = tl.maximum(end - num_queries + 1 - window, 0)
    return start, end


@triton.jit
def take_share(
    items: tl.tensor,
    merges: tl.tensor,
    keys: tl.tensor,
    rows: tl.tensor,
    row_cost: tl.tensor,
    min_keys: tl.tensor,
) -> Share:
    """A share of the sums of `keys` and `rows`. If it is empty, the worker's records say so."""
    share = _divide(keys, rows, row_cost, min_keys)
    _mark_if_idle(items, merges, share)
    return share


@triton.jit
def spread_rows(
    whole: Item,
    active: tl.tensor,
    share: Share,
    cost_before: tl.tensor,
    items_before: tl.tensor,
    row_cost: tl.tensor,
) -> Spread:
    cost = tl.where(active, (whole.end - whole.start).to(tl.int64) + row_cost, 0)
    high = cost_before + tl.cumsum(cost)
    low = high - cost
    following = items_before + tl.cumsum(active.to(tl.int32))
    first_worker = low // share.size
    num_parts = (high - 1) // share.size - first_worker + 1
    return Spread(active, low, high, following, first_worker, num_parts)


@triton.jit
def store_items(
    items: tl.tensor,
    whole: Item,
    spread: Spread,
    share: Share,
    first_slot: tl.tensor,
    KEYS: tl.constexpr,
) -> None:
    """This worker's part of each row, split at multiples of KEYS. `first_slot` may hold NONE."""
    worker = tl.program_id(0)
    cost, num_keys = spread.high - spread.low, (whole.end - whole.start).to(tl.int64)
    item = Item(
        whole.row,
        whole.start + _keys_before(share.low - spread.low, cost, num_keys, KEYS),
        whole.start + _keys_before(share.high - spread.low, cost, num_keys, KEYS),
        tl.where(first_slot == NONE, NONE, first_slot + worker - spread.first_worker),
        tl.where(spread.high < share.high, spread.following, NONE),
        whole.first_token,
        whole.num_queries,
        whole.seq_len,
    )
    index = tl.where(spread.low <= share.low, worker, spread.following - 1)
    store_records(items, index, item, _meets(spread, share))


@triton.jit
def store_boundary(
    merges: tl.tensor, whole: Item, spread: Spread, share: Share, first_slot: tl.tensor
) -> None:
    """The record of the boundary that ends this worker's share; none if `first_slot` is NONE."""
    worker = tl.program_id(0)
    merge = Merge(
        tl.where((spread.high > share.high) & (first_slot != NONE), spread.num_parts, NONE),
        first_slot,
        worker - spread.first_worker,
        whole.first_token,
        whole.num_queries,
    )
    is_last = _meets(spread, share) & (spread.high >= share.high)
    store_records(merges, worker + tl.zeros_like(whole.row), merge, is_last)


@triton.jit
def _balance_in_chunks(
    items: tl.tensor,
    merges: tl.tensor,
    seq_lens: tl.tensor,
    query_starts: tl.tensor,
    batch_size: tl.tensor,
    window: tl.tensor,
    row_cost: tl.tensor,
    min_keys: tl.tensor,
    max_queries: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    keys_by_head_tile = tl.zeros([CHUNK], tl.int64)
    rows_by_head_tile = tl.zeros([CHUNK], tl.int32)
    for first in range(0, batch_size, CHUNK):
        rows = first + tl.arange(0, CHUNK)
        active, whole = read_rows(seq_lens, query_starts, rows, batch_size, window, max_queries)
        keys_by_head_tile += whole.end - whole.start
        rows_by_head_tile += active.to(tl.int32)
    share = take_share(items, merges, keys_by_head_tile, rows_by_head_tile, row_cost, min_keys)

    cost_before = tl.zeros([], tl.int64)
    items_before = tl.num_programs(0)  # those that begin with their row follow the workers' first
    for first in range(0, batch_size, CHUNK):
        rows = first + tl.arange(0, CHUNK)
        active, whole = read_rows(seq_lens, query_starts, rows, batch_size, window, max_queries)
        spread = spread_rows(whole, active, share, cost_before, items_before, row_cost)
        _store_rows(items, merges, whole, spread, share)
        cost_before, items_before = tl.max(spread.high), tl.max(spread.following)


@triton.jit
def _divide(keys: tl.tensor, rows: tl.tensor, row_cost: tl.tensor, min_keys: tl.tensor) -> Share:
    worker, num_workers = tl.program_id(0), tl.num_programs(0)
    total_keys, total_rows = tl.sum(keys.to(tl.int64)), tl.sum(rows.to(tl.int32))
    total_cost = total_keys + total_rows.to(tl.int64) * row_cost
    num_busy = tl.minimum(tl.maximum(total_keys // min_keys, total_rows), num_workers)
    size = tl.maximum(tl.cdiv(total_cost, tl.maximum(num_busy, 1)), 1)
    return Share(size, worker * size, tl.minimum((worker + 1) * size, total_cost))


@triton.jit
def _mark_if_idle(items: tl.tensor, merges: tl.tensor, share: Share) -> None:
    if share.low >= share.high:
        tl.store(items + tl.program_id(0) * RECORD_SIZE, NONE)
        if merges is not None:
            tl.store(merges + tl.program_id(0) * RECORD_SIZE, NONE)


@triton.jit
def _store_rows(
    items: tl.tensor, merges: tl.tensor, whole: Item, spread: Spread, share: Share
) -> None:
    # The next split row starts no earlier than this one's last worker, so no slots overlap.
    first_slot = tl.where(spread.num_parts > 1, 2 * spread.first_worker, NONE)
    store_items(items, whole, spread, share, first_slot, GRAIN)
    store_boundary(merges, whole, spread, share, first_slot)


@triton.jit
def _meets(spread: Spread, share: Share) -> tl.tensor:
    return spread.active & (spread.low < share.high) & (spread.high > share.low)


@triton.jit
def _keys_before(
    part: tl.tensor, whole: tl.tensor, num_keys: tl.tensor, KEYS: tl.constexpr
) -> tl.tensor:
    """The keys in the first `part` / `whole` of a row: a multiple of KEYS, or all."""
    grains = tl.maximum(part, 0) * tl.cdiv(num_keys, KEYS) // tl.maximum(whole, 1)
    return tl.where(part >= whole, num_keys, grains * KEYS)


@triton.jit
def store_records(records: tl.tensor, index: tl.tensor, record: Item, valid: tl.tensor) -> None:
    for field in tl.static_range(len(record)):
        tl.store(records + index * RECORD_SIZE + field, record[field].to(tl.int32), mask=valid)
