"""The sum of each row by a program of its own. torch shares a row out by how many there are."""

import triton
import triton.language as tl
from torch import Tensor

from pagedkv.gpu import runtime

MAX_BLOCK = 2048


def row_sums(x: Tensor) -> Tensor:
    """Over the last axis of contiguous float32 values."""
    out, width = x.new_empty(x.shape[:-1]), x.shape[-1]
    block = min(triton.next_power_of_2(width), MAX_BLOCK)
    runtime.launch(row_sums_kernel, (out.numel(),), x.device, x, out, WIDTH=width, BLOCK=block)
    return out


@triton.jit
def row_sums_kernel(x: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        sums += tl.load(x + row * WIDTH + columns, columns < WIDTH, other=0.0)
    tl.store(out + row, tl.sum(sums))
