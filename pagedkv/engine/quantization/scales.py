"""Between floats and fp8 with a scale for each block of a matrix."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pagedkv.engine.layers.values import SCALE_BLOCK, Matrix

FP8 = torch.float8_e4m3fn
LARGEST = torch.finfo(FP8).max
MIN_SCALE = 2.0**-100  # for a block of zeros


class Block(NamedTuple):
    """The rows and columns that share a scale. The last blocks of a matrix may be cut short."""

    rows: int
    columns: int

    def counts(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """The shape of the scales of such a matrix."""
        return -(-shape[0] // self.rows), -(-shape[1] // self.columns)


def quantise(values: Tensor, block: Block) -> tuple[Tensor, Tensor]:
    """fp8 values and float32 scales. Each block's largest magnitude becomes fp8's largest."""
    (num_rows, num_columns), (down, across) = values.shape, block.counts(values.shape)
    padding = (0, across * block.columns - num_columns, 0, down * block.rows - num_rows)
    blocks = functional.pad(values, padding).view(down, block.rows, across, block.columns)
    scales = (blocks.abs().amax((1, 3), keepdim=True).float() / LARGEST).clamp_(min=MIN_SCALE)
    rounded = (blocks / scales).clamp_(-LARGEST, LARGEST).to(FP8).view(down * block.rows, -1)
    return rounded[:num_rows, :num_columns], scales.view(down, across)


def dequantise(values: Tensor, scales: Tensor, block: Block) -> Tensor:
    """In float32."""
    return values.float().mul_(spread(scales, block, Block(1, 1), values.shape))


def values_of(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    """Its weight if it has no scales, and else a dequantised copy."""
    weight, scales, _ = matrix
    if scales is None:
        return weight
    columns = SCALE_BLOCK if scales.shape[1] > 1 else weight.shape[1]
    return dequantise(weight, scales, Block(len(weight) // len(scales), columns)).to(dtype)


def spread(scales: Tensor, block: Block, other: Block, shape: tuple[int, ...]) -> Tensor:
    """The scales again, for `other` blocks: each gets that of its first value."""
    rows, columns = (
        torch.arange(0, size, step, device=scales.device) // old
        for size, step, old in zip(shape, other, block, strict=True)
    )
    return scales[rows][:, columns]
