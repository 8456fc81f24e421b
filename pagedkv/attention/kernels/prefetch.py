"""Ask L2 for a worker's first keys while the kernel before it is still running.

A decode call would otherwise begin with three dependent reads (item, table, keys) while memory
stands idle. What is read this early may be stale or garbage, so it only ever steers prefetches,
is held within its tensors, and is kept out of L1, where the real reads would find it.
"""

import triton
import triton.language as tl

from pagedkv.attention.kernels.schedule import RECORD_SIZE
from pagedkv.attention.kernels.views import Keys, View, locate, unpack

LINE_BITS = tl.constexpr(128 * 8)


@triton.jit
def peek_item(items: tl.tensor, worker: tl.tensor) -> tl.tuple:
    """The row, start and end of a worker's first item."""
    item = items + worker * RECORD_SIZE
    return _peek(item, True), _peek(item + 1, True), _peek(item + 2, True)


@triton.jit
def prefetch_keys(
    guess: tl.tuple,
    source: Keys,
    limits: tl.tuple,
    index: tl.tensor,
    L: tl.constexpr,
) -> None:
    """`index` counts the keys of a tile to ask for.

    `limits` are the number of rows, of keys that a row can have, and of blocks.
    """
    num_rows, capacity, num_blocks = limits
    row, start, end = guess
    if (row >= 0) & (row < num_rows) & (start >= 0) & (start < end) & (end <= capacity):
        keys, head = unpack(source, index)
        keys += start
        valid = keys < end
        if source.tables is None:
            blocks, offsets = row, keys
        else:
            table = source.tables + row.to(tl.int64) * source.table_stride
            blocks, offsets = _peek(table + keys // L.block_size, valid), keys % L.block_size
            valid &= (blocks >= 0) & (blocks < num_blocks)
        _prefetch(source.k, locate(source.k, blocks, offsets, head), valid, L.head_dim)
        if not L.reuses_keys:
            _prefetch(source.v, locate(source.v, blocks, offsets, head), valid, L.v_head_dim)


@triton.jit
def _peek(pointer: tl.tensor, valid: tl.tensor) -> tl.tensor:
    return tl.load(pointer, mask=valid, volatile=True)


@triton.jit
def _prefetch(view: View, heads: tl.tensor, valid: tl.tensor, HEAD_DIM: tl.constexpr) -> None:
    BITS: tl.constexpr = view.data.dtype.element_ty.primitive_bitwidth
    for first in tl.static_range(0, HEAD_DIM, LINE_BITS // BITS):
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; }",
            "=r,l,r",
            [heads + first * view.dim, valid.to(tl.int32)],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )
