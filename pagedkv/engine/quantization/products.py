"""Launch the fp8 kernels. As for 16-bit weights, settings change only at powers of two."""

import math
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from pagedkv.engine.layers import Matrix, Norm, tiles
from pagedkv.engine.layers.fused import MATVEC_MAX_COLUMNS, launch, num_warps
from pagedkv.engine.layers.values import SCALE_BLOCK
from pagedkv.engine.quantization import kernels
from pagedkv.engine.quantization.scales import FP8
from pagedkv.gpu import runtime

MATVEC_ROWS = 4
MATVEC_ROWS_WITH_NORM = 8  # since every program repeats the norm
MATVEC_COLUMNS_PER_WARP = 1024  # fewer warps spend fewer instructions on adding up their sums
MAX_VALUES_PER_WARP = 1024  # of a token that is quantised, all of which stays in registers
MAX_MULTIPLICATIONS = 1.5e10  # as in `tiles`, which fp8's faster arithmetic raises
TORCH_ALIGNMENT = 16


class Tokens(NamedTuple):
    """A product's inputs: 16-bit, or fp8 with a scale for each token."""

    values: Tensor  # [tokens, inputs], contiguous
    scales: Tensor | None = None  # float32 [tokens, 1]


def quantise(x: Tensor, *, gated: bool = False) -> Tokens:
    """If `gated`, `x` is gates followed by as many values, and SiLU(gate) * values is quantised."""
    out = _empty_tokens(len(x), x.shape[1] // 2 if gated else x.shape[1], x.device)
    settings = _rowwise_settings(out)
    launch(kernels.quantise_kernel, (len(x),), x.device, x.contiguous(), *out, gated, **settings)
    return out


def norm_and_quantise(update: Tensor, residual: Tensor, norm: Norm) -> tuple[Tokens, Tensor]:
    """As `layers.add_rms_norm`, but the normalised sum is quantised."""
    update, residual = update.contiguous(), residual.contiguous()
    num_tokens, width = residual.shape
    out, total = _empty_tokens(num_tokens, width, residual.device), torch.empty_like(residual)
    launch(
        kernels.norm_and_quantise_kernel,
        (num_tokens,),
        total.device,
        *(update, residual, total, *norm, *out),
        NUM_PARTS=len(update),
        **_rowwise_settings(out),
    )
    return out, total


def matvec(
    x: Tensor,
    matrix: Matrix,
    bias: Tensor | None,
    *,
    gated: bool = False,
    prologue: tuple = (None, None, None, 0.0),
) -> Tensor:
    """Project one token. `prologue` is a residual, where its sum with `x` goes, and a norm."""
    num_rows, num_columns = matrix.weight.shape
    out = x.new_empty(1, num_rows // 2 if gated else num_rows)
    block_n = MATVEC_ROWS if prologue[0] is None else MATVEC_ROWS_WITH_NORM
    block_k = min(max(triton.next_power_of_2(num_columns), 16), MATVEC_MAX_COLUMNS)
    launch(
        kernels.fp8_matvec_kernel,
        (triton.cdiv(num_rows, block_n),),
        out.device,
        *(x.contiguous(), matrix.weight, matrix.scales, bias, out, *prologue),
        N=out.shape[1],
        GATED=gated,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        num_warps=max(block_k // MATVEC_COLUMNS_PER_WARP, 1),
        **matrix.constants(),
    )
    return out


def matmul(
    x: Tokens,
    matrix: Matrix,
    bias: Tensor | None,
    dtype: torch.dtype,
    *,
    gated: bool = False,
    may_split: bool = False,
) -> Tensor:
    """Project into [parts, tokens, outputs] of `dtype`. Several parts are kept in float32."""
    num_tokens, (num_rows, num_columns) = len(x.values), matrix.weight.shape
    card = runtime.hardware(x.values.device)
    tile = choose_tile(x.values, matrix, card, may_split=may_split)
    shape = tile.num_parts, num_tokens, num_rows // 2 if gated else num_rows
    out = x.values.new_empty(shape, dtype=torch.float32 if tile.num_parts > 1 else dtype)
    launch(
        kernels.fp8_matmul_kernel,
        tile.grid(num_tokens, num_rows),
        out.device,
        *(*x, matrix.weight, matrix.scales, bias, out, num_tokens),
        N=out.shape[2],
        SPAN=num_columns // tile.num_parts,
        GATED=gated,
        **matrix.constants(),
        **tile.constants(),
    )
    return out


def choose_tile(
    x: Tensor, matrix: Matrix, card: runtime.Hardware, *, may_split: bool
) -> tiles.Tile:
    """The cuts that suit 16-bit weights, in stages of whole blocks of scales."""
    num_rows, num_columns = matrix.weight.shape
    num_blocks, rest = divmod(num_columns, SCALE_BLOCK)
    max_parts = math.gcd(tiles.MAX_PARTS, num_blocks) if may_split and not rest else 1
    tile = tiles.cut(len(x), num_rows, card, max_parts)._replace(block_k=SCALE_BLOCK)
    if x.dtype != FP8 and 1 < tile.num_parts < max_parts:
        # With two programs on an SM, one widens its weights while the other multiplies.
        tile = tile._replace(num_parts=2 * tile.num_parts)
    column_bytes = tile.block_n + tile.block_m * x.itemsize
    room = tiles.shared_memory(tile, len(x), num_rows, card) // column_bytes
    wider = (256,) if matrix.constants()["SCALE_BLOCKS"] == 1 else ()
    return tiles.pipeline(tile, num_columns // tile.num_parts, max(room, 2 * SCALE_BLOCK), wider)


def suits_torch(num_tokens: int, matrix: Matrix, dtype: torch.dtype) -> bool:
    """Whether torch's scaled product takes this one, and arithmetic is its limit.

    torch has block scales only with CUDA 12.9 on Hopper, and only for whole blocks.
    """
    weight = matrix.weight
    return (
        weight.is_cuda
        and dtype == torch.bfloat16
        and matrix.scales is not None
        and matrix.scales.shape == (len(weight), 1)
        and not any(size % TORCH_ALIGNMENT for size in weight.shape)
        and not tiles.is_memory_bound(num_tokens, weight, MAX_MULTIPLICATIONS)
    )


def torch_matmul(x: Tokens, matrix: Matrix, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Project quantised tokens into [tokens, outputs]."""
    assert x.scales is not None
    assert matrix.scales is not None
    operands = x.values, matrix.weight.T, x.scales, matrix.scales.view(1, -1)
    return torch._scaled_mm(*operands, bias=bias, out_dtype=dtype, use_fast_accum=True)


def _empty_tokens(num_tokens: int, width: int, device: torch.device) -> Tokens:
    values = torch.empty(num_tokens, width, dtype=FP8, device=device)
    return Tokens(values, values.new_empty(num_tokens, 1, dtype=torch.float32))


def _rowwise_settings(out: Tokens) -> dict[str, int]:
    width = out.values.shape[1]
    block = triton.next_power_of_2(width)
    warps = min(max(num_warps(block), block // MAX_VALUES_PER_WARP), 32)
    return {"WIDTH": width, "BLOCK": block, "num_warps": warps}
