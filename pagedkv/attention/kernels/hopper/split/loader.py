"""The warps that fetch K or V, each half of every tile.

A tile has an equal run of keys for each KV head of the pack, one run after another.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from pagedkv.attention.kernels.head_tiles import Place, own_queries
from pagedkv.attention.kernels.hopper.channel import reserve
from pagedkv.attention.kernels.hopper.pieces import (
    Stream,
    Tables,
    copy_piece,
    expect_tile,
    find_piece,
)
from pagedkv.attention.kernels.schedule import NONE, Item, LoneRow, load_item, split_lone_row
from pagedkv.gpu.pdl import wait_for_predecessor

PIECE = tl.constexpr(16)  # keys that one copy fetches; they lie in one block


class Chain(NamedTuple):
    """All that decides which tiles a program goes through."""

    items: gl.tensor
    lone: LoneRow
    place: Place
    max_queries: gl.tensor | None  # None in decode
    window: gl.tensor | None


@gluon.jit
def first_item(chain: Chain) -> Item:
    """This waits for the kernel before, so all that a warp does earlier is free."""
    wait_for_predecessor(True)
    if chain.lone.workers > 0:
        item, _ = split_lone_row(chain.lone, chain.place.worker)
    else:
        item = load_item(chain.items, chain.place.worker)
    return item


@gluon.jit
def tile_starts(item: Item, place: Place, L: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The first key of an item's first tile, and the keys from one tile to the next."""
    first = gl.where(item.start < item.end, item.start & -PIECE, item.end)
    return first, gl.cast(L.keys, gl.int32) >> place.pack_bits


@gluon.jit
def load_tiles(
    chain: Chain, stream: Stream, tables: Tables, HALF: gl.constexpr, L: gl.constexpr
) -> None:
    count = 0
    item = first_item(chain)
    while item.row != NONE:
        following = load_item(chain.items, item.link)  # early, to hide its latency
        if chain.max_queries is None:
            count = _load_item(item, count, chain.place, stream, tables, HALF, L)
        else:
            item, first, last = own_queries(item, chain.max_queries, chain.window)
            for _ in range(first, last, chain.max_queries):
                count = _load_item(item, count, chain.place, stream, tables, HALF, L)
        item = following


@gluon.jit
def _load_item(
    item: Item,
    count: gl.tensor,
    place: Place,
    stream: Stream,
    tables: Tables,
    HALF: gl.constexpr,
    L: gl.constexpr,
) -> gl.tensor:
    """Send the item's tiles, and return the channel's new count."""
    PIECES: gl.constexpr = L.keys // PIECE // 2
    first, step = tile_starts(item, place, L)
    for start in range(first, item.end, step):
        corners = []  # looked up before the wait for a stage, which hides the table's latency
        for piece in gl.static_range(HALF * PIECES, (HALF + 1) * PIECES):
            key = start + (piece * PIECE & step - 1)
            block, offset = find_piece(
                tables, item.row, key, item.end, key < item.end, L.block_size, PIECE
            )
            head = place.kv_head + (gl.cast(piece * PIECE, gl.int32) << place.pack_bits) // L.keys
            corners += [(block, offset, head)]
        stage = reserve(stream.channel, count)
        if HALF == 0:
            expect_tile(stream.channel, stage)
        for piece in gl.static_range(PIECES):
            block, offset, head = corners[piece]
            copy_piece(stream, stage, HALF * PIECES + piece, block, offset, head)
        count += 1
    return count
