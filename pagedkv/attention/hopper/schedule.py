"""Which program attends to which queries, decided on the device.

A work item is one tile of a row's queries, for one pack of heads. A small kernel numbers the
items so that the longest come first, and the attention kernel's programs draw numbers from a
counter until none is left. The plan that passes between the two is an array of int32 records:

    record 0       the counter, the number of items
    record 1 + i   of the row that ranks i-th by length: the end of its items' numbers, its index,
                   its first token in q, its queries, its keys, the horizon of its first query
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from pagedkv.attention.hopper.channel import Channel, open_channel, receive, release, reserve
from pagedkv.attention.kernels.pdl import release_successor, wait_for_predecessor

RECORD = tl.constexpr(8)
PLAN_ROWS = tl.constexpr(16)  # rows that one program of the planning kernel ranks
_RIVALS = tl.constexpr(128)  # rows that it compares them with at a time
_FIELDS = gl.constexpr(6)


class Work(NamedTuple):
    """A work item. One without queries says that no more will come."""

    row: gl.tensor
    head: gl.tensor  # the pack's first query head
    token: gl.tensor  # the first query's index in q
    num_queries: gl.tensor
    horizon: gl.tensor  # query i sees no key after horizon + i, and a window ends there
    key_stop: gl.tensor  # no query sees this key or a later one


@triton.jit
def _read_rows(
    rows: tl.tensor,
    batch: tl.tensor,
    query_starts: tl.tensor | None,
    seq_lens: tl.tensor | None,
    dense_queries: tl.tensor,
    dense_keys: tl.tensor,
    min_queries: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first token, queries and keys of each row; a row that is not ours has neither."""
    if query_starts is None:
        first = tl.zeros_like(rows)
        queries = first + dense_queries
    else:
        first = tl.load(query_starts + rows, rows < batch).to(tl.int32)
        queries = tl.load(query_starts + rows + 1, rows < batch) - first
    keys = dense_keys if seq_lens is None else tl.load(seq_lens + rows, rows < batch).to(tl.int32)
    ours = (rows < batch) & (queries >= min_queries)
    return first, tl.where(ours, queries, 0).to(tl.int32), tl.where(ours, keys, -1)


@triton.jit(
    do_not_specialize=[
        "batch", "dense_queries", "dense_keys", "min_queries", "query_offset", "reach",
    ],
    do_not_specialize_on_alignment=["query_starts", "seq_lens"],
)  # fmt: skip
def plan_prefill(
    plan: tl.tensor,
    batch: tl.tensor,
    query_starts: tl.tensor | None,
    seq_lens: tl.tensor | None,
    dense_queries: tl.tensor,
    dense_keys: tl.tensor,
    min_queries: tl.tensor,
    query_offset: tl.tensor | None,
    reach: tl.tensor,
    QUERIES: tl.constexpr,
    PACKS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Sort the rows by their keys, most first, by counting the rows that go before each."""
    release_successor(PDL)
    wait_for_predecessor(PDL)
    lengths = (batch, query_starts, seq_lens, dense_queries, dense_keys, min_queries)
    rows = tl.program_id(0) * PLAN_ROWS + tl.arange(0, PLAN_ROWS)
    first, queries, keys = _read_rows(rows, *lengths)
    rank = tl.zeros_like(rows)
    end = tl.cdiv(queries, QUERIES) * PACKS
    total = 0
    for start in range(0, batch, _RIVALS):
        rivals = start + tl.arange(0, _RIVALS)
        _, rival_queries, rival_keys = _read_rows(rivals, *lengths)
        items = tl.cdiv(rival_queries, QUERIES) * PACKS
        wins_tie = (rival_keys[None, :] == keys[:, None]) & (rivals[None, :] < rows[:, None])
        before = (rival_keys[None, :] > keys[:, None]) | wins_tie
        rank += tl.sum(before.to(tl.int32), 1)
        end += tl.sum(tl.where(before, items[None, :], 0), 1)
        total += tl.sum(items)

    position = keys - queries if query_offset is None else query_offset
    fields = (end, rows, first, queries, keys, position + reach)
    for field in tl.static_range(len(fields)):
        tl.store(plan + (1 + rank) * RECORD + field, fields[field], queries > 0)
    if tl.program_id(0) == 0:
        tl.store(plan, 0)
        tl.store(plan + 1, total)


@gluon.jit
def count_items(plan: gl.tensor) -> gl.tensor:
    return gl.load(plan + 1)


@gluon.jit
def draw_item(plan: gl.tensor) -> gl.tensor:
    """The next number that nobody has; each program starts with its own id."""
    return gl.num_programs(0) + gl.atomic_add(plan, 1, sem="relaxed")


@gluon.jit
def find_work(
    plan: gl.tensor, item: gl.tensor, rank: gl.tensor, CONFIG: gl.constexpr
) -> tuple[Work, gl.tensor]:
    """The item with this number, and the rank of its row, which is `rank` or a later one."""
    exists = item < count_items(plan)
    while exists & (item >= gl.load(plan + (1 + rank) * RECORD)):
        rank += 1
    record = plan + (1 + rank) * RECORD
    row_queries = gl.load(record + 3)
    row_keys = gl.load(record + 4)
    num_tiles = gl.cdiv(row_queries, CONFIG.queries)
    first_item = gl.load(record) - num_tiles * (CONFIG.num_heads // CONFIG.pack)
    tile, pack = _order_in_row(gl.where(exists, item - first_item, 0), num_tiles, row_keys, CONFIG)

    first_query = tile * CONFIG.queries
    num_queries = gl.minimum(row_queries - first_query, CONFIG.queries)
    horizon = gl.load(record + 5) + first_query
    whole_pieces = (horizon + num_queries + CONFIG.piece - 1) & -CONFIG.piece
    key_stop = gl.maximum(gl.minimum(whole_pieces, row_keys), 0)
    work = Work(
        gl.load(record + 1),
        pack * CONFIG.pack,
        gl.load(record + 2) + first_query,
        gl.where(exists, num_queries, 0),
        horizon,
        gl.where(exists, key_stop, 0),
    )
    return work, rank


@gluon.jit
def _order_in_row(
    index: gl.tensor, num_tiles: gl.tensor, num_keys: gl.tensor, CONFIG: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """The tile and pack of a row's `index`-th item.

    Heads go in sections whose K and V fit L2 together, and within a section the last queries,
    which see the most keys, go first.
    """
    KEYS_IN_L2: gl.constexpr = CONFIG.l2_bytes // (2 * (CONFIG.head_dim + CONFIG.v_head_dim))
    PACKS: gl.constexpr = CONFIG.num_heads // CONFIG.pack
    kv_heads = gl.maximum(KEYS_IN_L2 // gl.maximum(num_keys, 1), 1)
    section_packs = gl.minimum(kv_heads * (CONFIG.group // CONFIG.pack), PACKS)
    first_pack = index // (section_packs * num_tiles) * section_packs
    index -= first_pack * num_tiles
    section_packs = gl.minimum(section_packs, PACKS - first_pack)
    return num_tiles - 1 - index // section_packs, first_pack + index % section_packs


@gluon.jit
def key_tiles(
    work: Work, window: gl.tensor | None, CONFIG: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """The starts of the item's first and last tile of keys. It has one even if it sees no key."""
    last = gl.maximum(work.key_stop - 1, 0) // CONFIG.keys * CONFIG.keys
    return gl.minimum(first_key(work, window) // CONFIG.keys * CONFIG.keys, last), last


@gluon.jit
def first_key(work: Work, window: gl.tensor | None) -> gl.tensor:
    """The earliest key that any of the item's queries sees."""
    return gl.to_tensor(0) if window is None else gl.maximum(work.horizon + 1 - window, 0)


@gluon.jit
def open_work_channel(READERS: gl.constexpr) -> Channel:
    STAGES: gl.constexpr = 2
    layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    cells = gl.allocate_shared_memory(gl.int32, [STAGES * _FIELDS, 1], layout)
    return open_channel(cells, STAGES, READERS)


@gluon.jit
def send_work(channel: Channel, count: gl.tensor, work: Work) -> None:
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    stage = reserve(channel, count)
    for field in gl.static_range(_FIELDS):
        cell = channel.buffers.index(stage * _FIELDS + field)
        cell.store(gl.full([1], work[field], gl.int32, layout))
    gl.thread_barrier()
    mbarrier.arrive(channel.full.index(stage))


@gluon.jit
def receive_work(channel: Channel, count: gl.tensor) -> Work:
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    stage = receive(channel, count)
    fields = []
    for field in gl.static_range(_FIELDS):
        fields += [gl.sum(channel.buffers.index(stage * _FIELDS + field).load(layout), 0)]
    gl.thread_barrier()
    release(channel, count)
    return Work(*fields)
