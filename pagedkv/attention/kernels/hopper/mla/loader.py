"""The warps that fetch keys by TMA, each one piece of every tile."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from pagedkv.attention.kernels.hopper.channel import Channel, reserve
from pagedkv.attention.kernels.hopper.compat import reinterpret, tma_load
from pagedkv.attention.kernels.hopper.mla.common import first_item
from pagedkv.attention.kernels.hopper.mla.shapes import KEYS, LATENT, PIECE, ROPE, SLAB
from pagedkv.attention.kernels.hopper.pieces import Tables, find_piece
from pagedkv.attention.kernels.schedule import NONE, load_item

_TILE_BYTES = gl.constexpr(2 * KEYS * (LATENT + ROPE))


class Pages(NamedTuple):
    cache: tma.tensor_descriptor  # [blocks, tokens, dim]
    tables: Tables


@gluon.jit
def load_keys(
    items: gl.tensor,
    keys: Channel,
    pages: Pages,
    INDEX: gl.constexpr,
    NUM_HEADS: gl.constexpr,
    BLOCK_SIZE: gl.constexpr,
) -> None:
    num_tiles = 0
    item = first_item(items, NUM_HEADS)
    while item.row != NONE:
        following = load_item(items, item.link)  # early, to hide its latency
        for first in range(item.start, item.end, KEYS):
            # Looked up before the wait for a stage, which hides the table's latency too.
            key = first + INDEX * PIECE
            place = find_piece(
                pages.tables, item.row, key, item.end, key < item.end, BLOCK_SIZE, PIECE
            )
            stage = reserve(keys, num_tiles)
            full = keys.full.index(stage)
            if INDEX == 0:  # others' bytes may land sooner, but only this opens the barrier
                mbarrier.expect(full, _TILE_BYTES)
            _copy_piece(pages.cache, place, 0, keys.buffers.latent.index(stage), full, INDEX)
            _copy_piece(pages.cache, place, LATENT, keys.buffers.rope.index(stage), full, INDEX)
            num_tiles += 1
        item = following


@gluon.jit
def _copy_piece(
    cache: tma.tensor_descriptor,
    place: gl.tuple,
    FIRST_COLUMN: gl.constexpr,
    tile: gl.shared_memory_descriptor,
    full: gl.shared_memory_descriptor,
    INDEX: gl.constexpr,
) -> None:
    """Start to copy some rows of a tile. It lies in slabs of columns, each a copy of its own."""
    PIECES: gl.constexpr = KEYS // PIECE
    SLABS: gl.constexpr = tile.shape[1] // SLAB
    boxes = reinterpret(tile, cache.dtype, [SLABS * PIECES, 1, PIECE, SLAB], cache.layout)
    for slab in gl.static_range(SLABS):
        corner = [place[0], place[1], FIRST_COLUMN + slab * SLAB]
        tma_load(cache, corner, full, boxes.index(slab * PIECES + INDEX))
