"""Products on a GPU whose sums run through the columns in order, for any number of tokens.

Tensor cores then give an output the same bits in a tile of any shape. So, unlike the usual
projections, these never split a sum, take no other kernel for one token, and quantise either all
inputs or none.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from pagedkv.engine.deterministic import cublas
from pagedkv.engine.layers import Matrix, Norm, fused, tiles
from pagedkv.engine.layers.values import SCALE_BLOCK, Dense
from pagedkv.engine.quantization import products as fp8
from pagedkv.engine.quantization.kernels import fp8_matmul_kernel
from pagedkv.gpu import runtime

MAX_ELEMENTS = 2**31 - 1  # of an operand, since the kernels count tokens in 32 bits
NARROW_ROWS = 32  # of a weight in one program, where 64 would leave half of the SMs idle
MAX_NARROW_TOKENS = 32
MIN_WIDENED_TOKENS = 32  # in a tile; with fewer, fp8 weights take another instruction


class OrderedLinear(NamedTuple):
    """A `Projection`."""

    matrix: Matrix
    bias: Tensor | None
    by_cublas: Mapping[int, cublas.Settings]  # for each number of tokens that it may take

    @property
    def weight(self) -> Tensor:
        return self.matrix.weight

    def __call__(self, x: Tensor, *, gated: bool = False) -> Tensor:
        if gated and fused.is_wide(x, Dense(self.weight, self.bias)):
            return fused.wide_gated_matmul(x, self.weight)
        if settings := self.by_cublas.get(len(x)):
            out = cublas.linear(x, self.weight, settings)
            return fused.silu_multiply(out) if gated else out
        if len(x) > (most := MAX_ELEMENTS // max(self.weight.shape)):
            return torch.cat([self(part, gated=gated) for part in x.split(most)])
        if self.matrix.rounds_inputs:
            return _matmul(fp8.quantise(x), self, x.dtype, gated)
        if suits_hopper(self.matrix):
            return _hopper_matmul(x, self, gated)
        return _matmul(fp8.Tokens(x.contiguous()), self, x.dtype, gated)

    def parts(self, x: Tensor) -> Tensor:
        return self(x)[None]

    def after_norm(
        self, update: Tensor, residual: Tensor, norm: Norm, *, gated: bool = False
    ) -> tuple[Tensor, Tensor]:
        if self.matrix.rounds_inputs:
            x, total = fp8.norm_and_quantise(update, residual, norm)
            return _matmul(x, self, residual.dtype, gated), total
        normed, total = fused.add_rms_norm(update, residual, norm)
        return self(normed, gated=gated), total


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """Both are contiguous."""
    return OrderedLinear(Matrix(weight), None, {})(x)


def suits_hopper(matrix: Matrix) -> bool:
    """Whether the skinny kernels take this weight."""
    return tiles.is_skinny(1, matrix.weight, runtime.hardware(matrix.weight.device))


def _hopper_matmul(x: Tensor, projection: OrderedLinear, gated: bool) -> Tensor:
    dense = Dense(projection.weight, projection.bias)
    if gated:  # rounded first, as what cuBLAS gives is
        return fused.gated_matmul(x, dense, rounds=True)
    card, size = runtime.hardware(x.device), tiles.bucket(len(x))
    tile = tiles.choose_tile(size, dense.weight, card, may_split=False)
    if size <= MAX_NARROW_TOKENS and len(dense.weight) <= NARROW_ROWS * card.num_sms:
        room = card.shared_memory // (2 * (size + NARROW_ROWS))
        tile = tiles.pipeline(tiles.Tile(size, NARROW_ROWS), x.shape[1], room, (256, 128))
    if len(x) == 1:  # TMA is slow to read past the end, as it would in all rows of a tile but one
        return _matmul(fp8.Tokens(x.contiguous()), projection, x.dtype, False, tile)
    return fused.matmul(x, dense, tile=tile)[0]


def _matmul(
    x: fp8.Tokens,
    projection: OrderedLinear,
    dtype: torch.dtype,
    gated: bool,
    tile: tiles.Tile | None = None,
) -> Tensor:
    """The kernel for fp8 weights takes any other type too, and any shape."""
    matrix, num_tokens = projection.matrix, len(x.values)
    num_rows, num_columns = matrix.weight.shape
    tile = tile or _choose_tile(x.values, matrix)
    out = x.values.new_empty(num_tokens, num_rows // 2 if gated else num_rows, dtype=dtype)
    fused.launch(
        fp8_matmul_kernel,
        tile.grid(num_tokens, num_rows),
        out.device,
        *(*x, matrix.weight, matrix.scales, projection.bias, out, num_tokens),
        N=out.shape[1],
        SPAN=num_columns,
        GATED=gated,
        enable_fp_fusion=False,  # it may fuse otherwise for each tile
        **matrix.constants(),
        **tile.constants(),
    )
    return out


def _choose_tile(x: Tensor, matrix: Matrix) -> tiles.Tile:
    """Only Hopper is known to sum alike in all tiles, so other cards get one for all sizes."""
    card = runtime.hardware(x.device)
    if matrix.scales is None:
        return tiles.Tile(64, 64) if x.itemsize == 2 else tiles.Tile(32, 64, block_k=32)
    if card.capability != 90:
        return tiles.Tile(32, 64, block_k=SCALE_BLOCK)
    tile = fp8.choose_tile(x, matrix, card, may_split=False)
    if not matrix.rounds_inputs and tile.block_m < MIN_WIDENED_TOKENS:
        return tiles.Tile(MIN_WIDENED_TOKENS, 64, block_k=SCALE_BLOCK, num_stages=5)
    return tile
