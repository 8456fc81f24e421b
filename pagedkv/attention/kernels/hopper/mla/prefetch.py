"""Ask L2 for a worker's first two tiles while the kernel before it is still running."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from pagedkv.attention.kernels.hopper.mla.shapes import HEADS, LATENT, PIECE, ROPE
from pagedkv.attention.kernels.schedule import RECORD_SIZE
from pagedkv.attention.kernels.views import View

_KEY_BYTES = gl.constexpr(2 * (LATENT + ROPE))


@gluon.jit
def prefetch_first_tiles(
    items: gl.tensor,
    cache: View,
    tables: gl.tensor | None,
    table_stride: gl.tensor,
    limits: gl.tuple,
    NUM_HEADS: gl.constexpr,
    BLOCK_SIZE: gl.constexpr,
) -> None:
    """A piece for each warp, on the terms of `kernels.prefetch`: all it reads may be garbage."""
    num_rows, capacity, num_blocks = limits
    item = items + gl.program_id(0) // gl.cdiv(NUM_HEADS, HEADS) * RECORD_SIZE
    row = gl.load(item, volatile=True)
    start, end = gl.load(item + 1, volatile=True), gl.load(item + 2, volatile=True)
    if (row >= 0) & (row < num_rows) & (start >= 0) & (start < end) & (end <= capacity):
        warps = gl.arange(0, 8 * 32, gl.BlockedLayout([1], [32], [8], [0])) // 32
        keys = (start // PIECE + warps) * PIECE
        valid = keys < end
        if tables is None:
            blocks, offsets = row, keys
        else:
            table = tables + row.to(gl.int64) * table_stride
            blocks = gl.load(table + keys // BLOCK_SIZE, valid, 0, volatile=True)
            offsets = keys % BLOCK_SIZE
            valid &= (blocks >= 0) & (blocks < num_blocks)
        _prefetch(cache, blocks, offsets, gl.where(valid, gl.minimum(end - keys, PIECE), 0))


@gluon.jit
def _prefetch(cache: View, block: gl.tensor, offset: gl.tensor, num_keys: gl.tensor) -> None:
    """One thread of each warp asks, unless there are no keys or they have gaps between them."""
    size = gl.where(cache.token == LATENT + ROPE, num_keys * _KEY_BYTES, 0)
    gl.inline_asm_elementwise(
        "{ .reg .pred p; elect.sync _|p, 0xffffffff; setp.gt.and.s32 p, $2, 0, p;"
        "@p cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=r,l,r",
        [cache.data + block.to(gl.int64) * cache.outer + offset.to(gl.int64) * cache.token, size],
        dtype=gl.int32,
        is_pure=False,
        pack=1,
    )
