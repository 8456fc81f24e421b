"""A kernel over the rows of [outer, inner, WIDTH] tensors, each a pointer and two strides."""

import triton
import triton.language as tl

from pagedkv.engine.layers.kernels.rowwise import silu
from pagedkv.gpu.pdl import release_successor, wait_for_predecessor


@triton.jit
def _load(
    source: tl.tuple, rows: tl.tensor, columns: tl.tensor, inner: int, mask: tl.tensor
) -> tl.tensor:
    ptr, outer_stride, inner_stride = source
    offsets = (rows // inner).to(tl.int64) * outer_stride
    offsets += (rows % inner).to(tl.int64) * inner_stride
    return tl.load(ptr + offsets + columns, mask, other=0.0).to(tl.float32)


@triton.jit
def _activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        out = silu(x)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2 y)
        out = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        out = tl.sigmoid(x)
    return out


@triton.jit(do_not_specialize=["num_rows", "inner"])
def rows_kernel(
    x: tl.tuple,
    gate: tl.tuple,
    weight_ptr: tl.tensor,
    cos_ptr: tl.tensor,  # [outer, HALF]
    sin_ptr: tl.tensor,
    out_ptr: tl.tensor,
    eps: float,
    num_rows: int,
    inner: int,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Normalise, rotate and gate, each if asked. A norm needs `BLOCK` to cover a whole row."""
    release_successor(PDL)
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (rows < num_rows) & (columns < WIDTH)

    wait_for_predecessor(PDL)
    out = _load(x, rows, columns, inner, inside)
    if weight_ptr is not None:
        inverse_rms = tl.rsqrt(tl.sum(out * out, axis=1, keep_dims=True) / WIDTH + eps)
        out *= inverse_rms * tl.load(weight_ptr + columns, columns < WIDTH).to(tl.float32)
    if cos_ptr is not None:
        is_low, turns = columns < HALF, inside & (columns < 2 * HALF)
        partners = tl.where(is_low, columns + HALF, columns - HALF)
        other = _load(x, rows, partners, inner, turns)
        if weight_ptr is not None:
            weights = tl.load(weight_ptr + partners, columns < 2 * HALF, other=0.0)
            other *= inverse_rms * weights.to(tl.float32)
        angles = rows // inner * HALF + columns % HALF
        sin = tl.load(sin_ptr + angles, turns, other=0.0)
        out = (
            out * tl.load(cos_ptr + angles, turns, other=1.0) + tl.where(is_low, -sin, sin) * other
        )
    if ACTIVATION is not None:
        out *= _activate(_load(gate, rows, columns, inner, inside), ACTIVATION)
    tl.store(out_ptr + rows.to(tl.int64) * WIDTH + columns, out, inside)
