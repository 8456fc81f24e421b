"""The two warps that feed the kernel: one draws work and fetches Q and K, the other fetches V.

Slots past a row's end may hold NaN, which a weight of zero does not cancel, so they must never
reach shared memory. The copy of the last piece therefore starts early, so as to end on the last
key. That leaves a gap before its keys, which holds zeros (TMA's fill for rows before a block's
first) or earlier keys again, and which the consumers mask. Pieces after it are all zeros:

    keys 0 to 21, pieces of 8:   | 0 ... 7 | 8 ... 15 | gap gap 16 ... 21 | zeros |
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from pagedkv.attention.kernels.hopper.channel import Channel, receive_work, reserve, send_work
from pagedkv.attention.kernels.hopper.compat import reinterpret, tma_load
from pagedkv.attention.kernels.hopper.plan import (
    RECORD,
    Work,
    describe_item,
    draw_item,
    find_record,
    key_tiles,
)


class Stream(NamedTuple):
    """A tensor [batch or blocks, tokens, heads, dim], and the channel that its tiles go through."""

    source: tma.tensor_descriptor
    channel: Channel


class Tables(NamedTuple):
    entries: gl.tensor | None
    row_stride: gl.tensor


@gluon.jit
def load_q_and_k(
    plan: gl.tensor,
    works: Channel,
    queries: Stream,
    keys: Stream,
    tables: Tables,
    window: gl.tensor | None,
    DENSE: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Draw items until none is left. The closing item gets a Q and a K too, but no V."""
    item = gl.program_id(0)
    record = plan + RECORD
    num_items = 0
    num_tiles = 0
    more = True
    while more:
        record = find_record(plan, item, record)
        work = describe_item(plan, item, record, window, CONFIG)
        send_work(works, num_items, work)
        stage = _expect_tile(queries.channel, num_items)
        _copy_piece(queries, stage, 0, work.row if DENSE else 0, work.token, work.head)
        num_tiles = _load_tiles(keys, num_tiles, work, tables, CONFIG)
        num_items += 1
        more = work.num_queries > 0
        item = draw_item(plan)


@gluon.jit
def load_v(works: Channel, values: Stream, tables: Tables, CONFIG: gl.constexpr) -> None:
    work = receive_work(works, 0)
    num_items = 1
    num_tiles = 0
    while work.num_queries > 0:
        num_tiles = _load_tiles(values, num_tiles, work, tables, CONFIG)
        work = receive_work(works, num_items)
        num_items += 1


@gluon.jit
def _load_tiles(
    stream: Stream, count: gl.tensor, work: Work, tables: Tables, CONFIG: gl.constexpr
) -> gl.tensor:
    """Send the item's tiles, last first, and return the channel's new count."""
    first, start = key_tiles(work, CONFIG)
    while start >= first:
        if not CONFIG.piece_is_page:
            _load_tile(stream, count, start, work, tables, CONFIG, WHOLE_PAGES=False)
        elif (start >= work.key_start) & (start + CONFIG.keys <= work.key_stop):
            _load_tile(stream, count, start, work, tables, CONFIG, WHOLE_PAGES=True)
        else:
            _load_tile(stream, count, start, work, tables, CONFIG, WHOLE_PAGES=False)
        count += 1
        start -= CONFIG.keys
    return count


@gluon.jit
def _load_tile(
    stream: Stream,
    count: gl.tensor,
    start: gl.tensor,
    work: Work,
    tables: Tables,
    CONFIG: gl.constexpr,
    WHOLE_PAGES: gl.constexpr,
) -> None:
    """With small pages a loader can barely keep up, so most tiles do without the edge cases."""
    PIECES: gl.constexpr = CONFIG.keys // CONFIG.piece
    places = []  # looked up before the wait for a stage, which hides the table's latency
    for piece in gl.static_range(PIECES):
        if WHOLE_PAGES:
            entries = _table(tables, work) + start.to(gl.uint32) // CONFIG.block_size
            places += [(gl.load(entries + piece).to(gl.int32), 0)]
        else:
            places += [_find_piece(start + piece * CONFIG.piece, work, tables, CONFIG)]
    stage = _expect_tile(stream.channel, count)
    for piece in gl.static_range(PIECES):
        block, offset = places[piece]
        _copy_piece(stream, stage, piece, block, offset, work.head // CONFIG.group)


@gluon.jit
def _table(tables: Tables, work: Work) -> gl.tensor:
    return tables.entries + work.row.to(gl.int64) * tables.row_stride


@gluon.jit
def _find_piece(
    key: gl.tensor, work: Work, tables: Tables, CONFIG: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """The block, and the offset in it, from which to copy the piece that starts at `key`."""
    seen = (key < work.key_stop) & (key + CONFIG.piece > work.key_start)
    if CONFIG.block_size is None:
        block = work.row
        offset = key
    else:
        block = gl.load(_table(tables, work) + key // CONFIG.block_size, seen, 0).to(gl.int32)
        offset = key % CONFIG.block_size
    gap = gl.maximum(key + CONFIG.piece - work.key_stop, 0)
    return block, gl.where(seen, offset - gap, -CONFIG.piece)


@gluon.jit
def _expect_tile(channel: Channel, count: gl.tensor) -> gl.tensor:
    """Reserve a stage, whose barrier is to open when a whole tile has arrived."""
    stage = reserve(channel, count)
    BYTES: gl.constexpr = 2 * channel.buffers.shape[1] * channel.buffers.shape[2]
    mbarrier.expect(channel.full.index(stage), BYTES)
    return stage


@gluon.jit
def _copy_piece(
    stream: Stream,
    stage: gl.tensor,
    piece: gl.constexpr,
    block: gl.tensor,
    token: gl.tensor,
    head: gl.tensor,
) -> None:
    """Start to copy some rows of a tile. It lies in slabs of columns, each a copy of its own."""
    source, channel = stream
    TOKENS: gl.constexpr = source.block_shape[1]
    HEADS: gl.constexpr = source.block_shape[2]
    SLAB: gl.constexpr = source.block_shape[3]
    PIECES: gl.constexpr = channel.buffers.shape[1] // (TOKENS * HEADS)
    SLABS: gl.constexpr = channel.buffers.shape[2] // SLAB
    BOXES: gl.constexpr = [SLABS * PIECES, 1, TOKENS, HEADS, SLAB]
    boxes = reinterpret(channel.buffers.index(stage), source.dtype, BOXES, source.layout)
    for slab in gl.static_range(SLABS):
        box = boxes.index(slab * PIECES + piece)
        corner = [block, token, head, slab * SLAB]
        tma_load(source, corner, channel.full.index(stage), box)
