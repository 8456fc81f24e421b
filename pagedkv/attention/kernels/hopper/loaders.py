"""The two warps that feed the kernel: one draws work and fetches Q and K, the other fetches V."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from pagedkv.attention.kernels.hopper.channel import Channel, receive_work, reserve, send_work
from pagedkv.attention.kernels.hopper.pieces import (
    Stream,
    Tables,
    copy_in_place,
    copy_piece,
    expect_tile,
    find_piece,
)
from pagedkv.attention.kernels.hopper.plan import (
    RECORD,
    Work,
    describe_decode,
    describe_item,
    draw_item,
    find_record,
    key_tiles,
    record_of_short_row,
)


class Draws(NamedTuple):
    """Where a program's items come from."""

    plan: gl.tensor | None
    seq_lens: gl.tensor | None  # in place of a plan
    first: gl.tensor


@gluon.jit
def load_q_and_k(
    draws: Draws,
    works: Channel,
    queries: Stream,
    keys: Stream,
    tables: Tables,
    window: gl.tensor | None,
    DENSE: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Until no item is left. The closing item gets a Q and a K too, but no V."""
    plan, item = draws.plan, draws.first
    if draws.plan is not None:
        record = plan + RECORD
    num_items = 0
    num_tiles = 0
    more = True
    while more:
        if draws.plan is None:
            work = describe_decode(draws.seq_lens, item, num_items == 0, window, CONFIG)
        else:
            if CONFIG.consumers == 1:
                record = record_of_short_row(plan, item, CONFIG)
            else:
                record = find_record(plan, item, record)
            work = describe_item(plan, item, record, window, CONFIG)
        send_work(works, num_items, work)
        stage = reserve(queries.channel, num_items)
        expect_tile(queries.channel, stage)
        copy_piece(queries, stage, 0, work.row if DENSE else 0, work.token, work.head)
        num_tiles = _load_tiles(keys, num_tiles, work, tables, CONFIG)
        num_items += 1
        more = work.num_queries > 0
        if draws.plan is not None:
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
            entries = tables.entries + work.row.to(gl.int64) * tables.row_stride
            entries += start.to(gl.uint32) // CONFIG.block_size
            places += [(gl.load(entries + piece).to(gl.int32), 0)]
        else:
            key, end = start + piece * CONFIG.piece, work.key_stop
            seen = (key < end) & (key + CONFIG.piece > work.key_start)
            places += [
                find_piece(tables, work.row, key, end, seen, CONFIG.block_size, CONFIG.piece)
            ]
    stage = reserve(stream.channel, count)
    expect_tile(stream.channel, stage)
    for piece in gl.static_range(PIECES):
        block, offset = places[piece]
        if CONFIG.invariant:
            copy_in_place(stream, stage, piece, block, offset, work.head // CONFIG.group)
        else:
            copy_piece(stream, stage, piece, block, offset, work.head // CONFIG.group)
