"""Copying pieces of pages into tiles by TMA.

Slots past a row's end may hold NaN, which a weight of zero does not cancel, so they must never
reach shared memory. The copy of the last piece therefore starts early, so as to end on the last
key. That leaves a gap before its keys, which holds zeros (TMA's fill for rows before a block's
first) or earlier keys again, and which the consumers mask. Pieces after it are all zeros:

    keys 0 to 21, pieces of 8:   | 0 ... 7 | 8 ... 15 | gap gap 16 ... 21 | zeros |

The gap moves keys to other columns, and so changes the order of their sums. `copy_in_place` leaves
none, for `batch_invariant`.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from pagedkv.attention.kernels.hopper.channel import Channel
from pagedkv.attention.kernels.hopper.compat import reinterpret, tma_load
from pagedkv.attention.kernels.hopper.fence import Steps, fenced_corner


class Stream(NamedTuple):
    """A tensor [batch or blocks, tokens, heads, dim], and the channel that its tiles go through."""

    source: tma.tensor_descriptor
    channel: Channel
    steps: Steps | None = None  # only if `source` is for `copy_in_place`


class Tables(NamedTuple):
    entries: gl.tensor | None  # None if each row is one block
    row_stride: gl.tensor


@gluon.jit
def find_piece(
    tables: Tables,
    row: gl.tensor,
    key: gl.tensor,
    end: gl.tensor,
    is_seen: gl.tensor,
    BLOCK_SIZE: gl.constexpr,
    PIECE: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """The block, and the offset in it, from which to copy the piece that starts at `key`."""
    if tables.entries is None:
        block, offset = row, key
    else:
        table = tables.entries + row.to(gl.int64) * tables.row_stride
        position = key.to(gl.uint32)  # never negative, and unsigned division is a plain shift
        block = gl.load(table + position // BLOCK_SIZE, is_seen, 0).to(gl.int32)
        offset = (position % BLOCK_SIZE).to(gl.int32)
    gap = gl.maximum(key + PIECE - end, 0)
    return block, gl.where(is_seen, offset - gap, -PIECE)


@gluon.jit
def expect_tile(channel: Channel, stage: gl.tensor) -> None:
    """Have a stage's barrier open when a whole tile has arrived, even if some of it came sooner."""
    BYTES: gl.constexpr = 2 * channel.buffers.shape[1] * channel.buffers.shape[2]
    mbarrier.expect(channel.full.index(stage), BYTES)


@gluon.jit
def copy_piece(
    stream: Stream,
    stage: gl.tensor,
    piece: gl.constexpr,
    block: gl.tensor,
    token: gl.tensor,
    head: gl.tensor,
) -> None:
    """Start to copy some rows of a tile. It lies in slabs of columns, each a copy of its own."""
    source, channel, _ = stream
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


@gluon.jit
def copy_in_place(
    stream: Stream,
    stage: gl.tensor,
    piece: gl.constexpr,
    block: gl.tensor,
    token: gl.tensor,
    head: gl.tensor,
) -> None:
    """As `copy_piece`, from a fenced descriptor: a last piece has its keys first, then zeros."""
    source, channel, steps = stream
    TOKENS: gl.constexpr = source.block_shape[2]
    SLAB: gl.constexpr = source.block_shape[4]
    PIECES: gl.constexpr = channel.buffers.shape[1] // TOKENS
    SLABS: gl.constexpr = channel.buffers.shape[2] // SLAB
    BOXES: gl.constexpr = [SLABS * PIECES, 1, 1, TOKENS, 1, SLAB]
    boxes = reinterpret(channel.buffers.index(stage), source.dtype, BOXES, source.layout)
    back, end, first = fenced_corner(steps, gl.to_tensor(block), gl.to_tensor(token), TOKENS)
    for slab in gl.static_range(SLABS):
        corner = [back, end, first, head, slab * SLAB]
        tma_load(source, corner, channel.full.index(stage), boxes.index(slab * PIECES + piece))
