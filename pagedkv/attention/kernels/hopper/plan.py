"""How a batch is split into work items, which is decided on the device.

A work item is a tile of one row's queries, for one pack of heads, over all their keys or a part
of them. A small kernel numbers the items so that the longest come first. Its plan is an array of
int32 records:

    record 0       a counter from which programs draw numbers; how many items there are; how many
                   of them, the first ones, are parts
    record 1 + i   of the row that ranks i-th by length: the end of its items' numbers, its index,
                   its first token in q, its queries, its keys, its horizon, its parts per tile
"""

from typing import NamedTuple

import triton
import triton.language as tl

from pagedkv.gpu.pdl import release_successor, wait_for_predecessor

RECORD = tl.constexpr(8)
PLAN_ROWS = tl.constexpr(16)  # rows that one program of the planning kernel ranks
_RIVALS = tl.constexpr(128)  # rows that it compares them with at a time
MIN_SPLIT_KEYS = tl.constexpr(2048)  # in a shorter row it saves little more than merging costs
MAX_PARTS = tl.constexpr(32)
_MIN_PART_KEYS = tl.constexpr(256)


class Work(NamedTuple):
    """A work item. One without queries says that no more will come."""

    row: tl.tensor
    head: tl.tensor  # the pack's first query head
    token: tl.tensor  # the first query's index in q
    num_queries: tl.tensor
    horizon: tl.tensor  # query i sees no key after horizon + i, and a window ends there
    key_start: tl.tensor  # no query sees a key before this
    key_stop: tl.tensor  # nor this one or a later
    slot: tl.tensor  # where a part's result goes; -1 for a whole item


class RowLengths(NamedTuple):
    size: tl.tensor
    query_starts: tl.tensor | None
    seq_lens: tl.tensor | None
    dense_queries: tl.tensor  # stand in where those two are None
    dense_keys: tl.tensor
    min_queries: tl.tensor
    max_queries: tl.tensor | None


@triton.jit(
    do_not_specialize=[
        "size", "dense_queries", "dense_keys", "min_queries", "query_offset", "reach", "max_keys",
        "first_drawn", "max_queries",
    ],
    do_not_specialize_on_alignment=["query_starts", "seq_lens"],
)  # fmt: skip
def plan_prefill(
    plan: tl.tensor,
    size: tl.tensor,
    query_starts: tl.tensor | None,
    seq_lens: tl.tensor | None,
    dense_queries: tl.tensor,
    dense_keys: tl.tensor,
    min_queries: tl.tensor,
    query_offset: tl.tensor | None,
    reach: tl.tensor,
    max_keys: tl.tensor,  # that one tile of queries can see
    first_drawn: tl.tensor,  # programs take the numbers below this one by their ids
    max_queries: tl.tensor | None,
    QUERIES: tl.constexpr,
    PACKS: tl.constexpr,
    PROGRAMS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Sort the rows by their keys, most first, by counting the rows that go before each."""
    release_successor(PDL)
    wait_for_predecessor(PDL)
    batch = RowLengths(
        size, query_starts, seq_lens, dense_queries, dense_keys, min_queries, max_queries
    )
    share = _fair_share(batch, max_keys, QUERIES, PACKS, PROGRAMS)
    rows = tl.program_id(0) * PLAN_ROWS + tl.arange(0, PLAN_ROWS)
    first, queries, keys = _read_rows(batch, rows)
    parts = _count_parts(keys, max_keys, share)
    rank = tl.zeros_like(rows)
    end = tl.cdiv(queries, QUERIES) * PACKS * parts
    num_items, num_parts = 0, 0
    for start in range(0, size, _RIVALS):
        rivals = start + tl.arange(0, _RIVALS)
        _, rival_queries, rival_keys = _read_rows(batch, rivals)
        rival_parts = _count_parts(rival_keys, max_keys, share)
        items = tl.cdiv(rival_queries, QUERIES) * PACKS * rival_parts
        wins_tie = (rival_keys[None, :] == keys[:, None]) & (rivals[None, :] < rows[:, None])
        before = (rival_keys[None, :] > keys[:, None]) | wins_tie
        rank += tl.sum(before.to(tl.int32), 1)
        end += tl.sum(tl.where(before, items[None, :], 0), 1)
        num_items += tl.sum(items)
        num_parts += tl.sum(tl.where(rival_parts > 1, items, 0))

    position = keys - queries if query_offset is None else query_offset
    fields = (end, rows, first, queries, keys, position + reach, parts)
    for field in tl.static_range(len(fields)):
        tl.store(plan + (1 + rank) * RECORD + field, fields[field], queries > 0)
    if tl.program_id(0) == 0:
        tl.store(plan, first_drawn)
        tl.store(plan + 1, num_items)
        tl.store(plan + 2, num_parts)


@triton.jit
def _read_rows(batch: RowLengths, rows: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first token, queries and keys of each row; a row that is not ours has neither."""
    exists = rows < batch.size
    if batch.seq_lens is None:
        first, queries, keys = tl.zeros_like(rows), batch.dense_queries, batch.dense_keys
    elif batch.query_starts is None:
        first, queries = rows, tl.zeros_like(rows) + 1
        keys = tl.load(batch.seq_lens + rows, exists).to(tl.int32)
    else:
        first = tl.load(batch.query_starts + rows, exists).to(tl.int32)
        queries = tl.load(batch.query_starts + rows + 1, exists).to(tl.int32) - first
        keys = tl.load(batch.seq_lens + rows, exists).to(tl.int32)
    ours = exists & (queries >= batch.min_queries)
    if batch.max_queries is not None:
        ours &= queries <= batch.max_queries
    return first, tl.where(ours, queries, 0), tl.where(ours, tl.maximum(keys, 0), -1)


@triton.jit
def _fair_share(
    batch: RowLengths,
    max_keys: tl.tensor,
    QUERIES: tl.constexpr,
    PACKS: tl.constexpr,
    PROGRAMS: tl.constexpr,
) -> tl.tensor:
    """The keys that each program would visit if all did the same."""
    visits = tl.zeros([_RIVALS], tl.int64)
    for start in range(0, batch.size, _RIVALS):
        _, queries, keys = _read_rows(batch, start + tl.arange(0, _RIVALS))
        visits += tl.cdiv(queries, QUERIES).to(tl.int64) * tl.minimum(keys, max_keys)
    return tl.minimum(tl.cdiv(tl.sum(visits) * PACKS, PROGRAMS), max_keys).to(tl.int32)


@triton.jit
def _count_parts(keys: tl.tensor, max_keys: tl.tensor, share: tl.tensor) -> tl.tensor:
    """No part is less than a share, so a batch never has more parts than there are programs."""
    keys = tl.minimum(keys, max_keys)
    parts = tl.where(keys < MIN_SPLIT_KEYS, 1, keys // tl.maximum(share, _MIN_PART_KEYS))
    return tl.minimum(tl.maximum(parts, 1), MAX_PARTS)


@triton.jit
def count_items(plan: tl.tensor) -> tl.tensor:
    return tl.load(plan + 1)


@triton.jit
def count_parts(plan: tl.tensor) -> tl.tensor:
    return tl.load(plan + 2)


@triton.jit
def draw_item(plan: tl.tensor) -> tl.tensor:
    """The next number that nobody has."""
    return tl.atomic_add(plan, 1, sem="relaxed")


@triton.jit
def find_record(plan: tl.tensor, item: tl.tensor, record: tl.tensor) -> tl.tensor:
    """The record of the item's row, searching on from `record`. It stays if there is no item."""
    while (item < count_items(plan)) & (item >= tl.load(record)):
        record += RECORD
    return record


@triton.jit
def record_of_short_row(plan: tl.tensor, item: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """`find_record` without a search, where each row is one item for each pack of heads."""
    return plan + RECORD * (1 + tl.minimum(item, count_items(plan) - 1) // CONFIG.packs)


@triton.jit
def which_part(item: tl.tensor, record: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The item's place among the parts of its tile, which have consecutive numbers; how many."""
    parts = tl.load(record + 6)
    return parts - 1 - (tl.load(record) - 1 - item) % parts, parts


@triton.jit
def describe_item(
    plan: tl.tensor,
    item: tl.tensor,
    record: tl.tensor,
    window: tl.tensor | None,
    CONFIG: tl.constexpr,
) -> Work:
    exists = item < count_items(plan)
    item = tl.minimum(item, tl.load(record) - 1)
    row_queries, row_keys = tl.load(record + 3), tl.load(record + 4)
    part, parts = which_part(item, record)
    num_tiles = (row_queries + CONFIG.queries - 1) // CONFIG.queries
    index = num_tiles * CONFIG.packs - 1 - (tl.load(record) - 1 - item) // parts
    tile, pack = _order_in_row(index, num_tiles, row_keys, CONFIG)

    first_query = tile * CONFIG.queries
    num_queries = tl.minimum(row_queries - first_query, CONFIG.queries)
    horizon = tl.load(record + 5) + first_query
    start, stop = _key_range(horizon, num_queries, row_keys, window, CONFIG)
    if parts > 1:
        start, stop = _split(start, stop, part, parts, CONFIG)
    sees_keys = exists & (start < stop)
    return Work(
        row=tl.load(record + 1),
        head=pack * CONFIG.pack,
        token=tl.load(record + 2) + first_query,
        num_queries=tl.where(exists, num_queries, 0),
        horizon=horizon,
        key_start=tl.where(sees_keys, start, 0),
        key_stop=tl.where(sees_keys, stop, 0),
        slot=tl.where(parts > 1, item, -1),
    )


@triton.jit
def describe_decode(
    seq_lens: tl.tensor,
    item: tl.tensor,
    exists: tl.tensor,
    window: tl.tensor | None,
    CONFIG: tl.constexpr,
) -> Work:
    """An item of a decode call so small that each has a program, and so needs no plan."""
    row = item // CONFIG.packs
    num_keys = tl.maximum(tl.load(seq_lens + row).to(tl.int32), 0)
    start, stop = _key_range(num_keys - 1, 1, num_keys, window, CONFIG)
    return Work(
        row=row,
        head=item % CONFIG.packs * CONFIG.pack,
        token=row,
        num_queries=exists.to(tl.int32),
        horizon=num_keys - 1,
        key_start=tl.where(exists, start, 0),
        key_stop=tl.where(exists, stop, 0),
        slot=0 * item - 1,
    )


@triton.jit
def _order_in_row(
    index: tl.tensor, num_tiles: tl.tensor, num_keys: tl.tensor, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The tile and pack that come `index`-th in a row.

    Heads go in sections whose K and V fit L2 together, and within a section the last queries,
    which see the most keys, go first.
    """
    kv_heads = tl.maximum(CONFIG.keys_in_l2 // tl.maximum(num_keys, 1), 1)
    section_packs = tl.minimum(kv_heads * (CONFIG.group // CONFIG.pack), CONFIG.packs)
    first_pack = index // (section_packs * num_tiles) * section_packs
    index -= first_pack * num_tiles
    section_packs = tl.minimum(section_packs, CONFIG.packs - first_pack)
    return num_tiles - 1 - index // section_packs, first_pack + index % section_packs


@triton.jit
def _key_range(
    horizon: tl.tensor,
    num_queries: tl.tensor,
    num_keys: tl.tensor,
    window: tl.tensor | None,
    CONFIG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The keys that a tile of queries sees, up to the end of a piece unless the row ends first."""
    start = tl.maximum(0 if window is None else horizon + 1 - window, 0)
    stop = (horizon + num_queries + CONFIG.piece - 1) & -CONFIG.piece
    return start, tl.maximum(tl.minimum(stop, num_keys), start)


@triton.jit
def _split(
    start: tl.tensor, stop: tl.tensor, part: tl.tensor, parts: tl.tensor, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """One part of a range of keys, which is split between tiles."""
    first = start // CONFIG.keys
    count = (stop + CONFIG.keys - 1) // CONFIG.keys - first
    return (
        tl.maximum(start, (first + count * part // parts) * CONFIG.keys),
        tl.minimum(stop, (first + count * (part + 1) // parts) * CONFIG.keys),
    )


@triton.jit
def key_tiles(work: Work, CONFIG: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The starts of the item's first and last tile of keys. It has one even if it sees no key."""
    return work.key_start & -CONFIG.keys, tl.maximum(work.key_stop - 1, 0) & -CONFIG.keys
