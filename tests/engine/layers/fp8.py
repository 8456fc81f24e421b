"""Random fp8 matrices, and plain-torch stand-ins for the products over them."""

from typing import NamedTuple

import numpy as np
import torch

from pagedkv.engine.layers import Matrix, reference
from pagedkv.engine.quantization.scales import FP8, Block, dequantise, quantise


def mend_interpreter(monkeypatch):
    """Triton's interpreter loses the carry when it rounds up to a power of two in fp8."""
    import triton.language as tl
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    def mended(values, source, target, rounding):
        if target != tl.float8e4nv:
            return convert(values, source, target, rounding)
        return torch.from_numpy(np.array(values)).clamp(-448, 448).to(FP8).view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", mended)


def random_matrix(rows, columns, block, device, dtype=None):
    """A `Matrix` and its values in float32. With no `block` it has `dtype`, and no scales."""
    generator = torch.Generator(device).manual_seed(rows + columns)
    values = torch.randn(rows, columns, generator=generator, device=device) * columns**-0.5
    if block is None:
        return Matrix(values.to(dtype)), values.to(dtype).float()
    weight, scales = quantise(values, block)
    scales *= 0.5 + torch.rand(scales.shape, generator=generator, device=device)  # tell them apart
    return Matrix(weight.contiguous(), scales, True), dequantise(weight, scales, block)


def rounded(x):
    """`x` after a trip through fp8, with a scale for each token."""
    block = Block(1, x.shape[1])
    return dequantise(*quantise(x.float(), block), block)


def mlp(x, gate_up, down, rounding=lambda x: x):
    return rounding(reference.silu_multiply(rounding(x) @ gate_up.T)) @ down.T


def error(actual, expected):
    """Of the worst token, relative to its size."""
    return ((actual.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()


class Inputs(NamedTuple):
    update: torch.Tensor
    residual: torch.Tensor
    norm: reference.Norm

    @classmethod
    def random(cls, num_tokens, width, device, dtype):
        generator = torch.Generator(device).manual_seed(num_tokens)
        values = torch.randn(2 * num_tokens + 1, width, generator=generator, device=device)
        update, residual, weight = values.to(dtype).split([num_tokens, num_tokens, 1])
        return cls(update[None], residual.clone(), reference.Norm(1 + weight[0] / 4, 0.1))

    def normed_and_total(self):
        return reference.add_rms_norm(self.update.float(), self.residual.float(), self.norm)
