"""Inputs whose product shows the order in which it was summed."""

import torch
from torch import Tensor


def cancelling(num_tokens: int, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Tokens, and a weight like this one, whose exact product is 0.

    All that comes out is rounding error, so another order changes most outputs, even in 16 bits.
    """
    generator = torch.Generator(weight.device).manual_seed(0)
    half = weight.shape[1] // 2

    def twice(num_rows: int, sign: int) -> Tensor:
        values = weight.new_zeros(num_rows, weight.shape[1])
        values[:, :half].normal_(generator=generator)
        torch.mul(values[:, :half], sign, out=values[:, half : 2 * half])
        return values

    return twice(num_tokens, -1), twice(len(weight), 1)
