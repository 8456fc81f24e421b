"""Describing tensors to TMA, Hopper's copy engine."""

from typing import Any

import torch

VECTOR = 8  # 16-bit values in the 16 bytes to which TMA and our stores need alignment
SLAB = 64  # and in one 128-byte swizzle, the widest that one TMA copy moves


def is_tileable(tensor: torch.Tensor) -> bool:
    *sizes, dim = tensor.shape
    *strides, last = tensor.stride()
    return (
        tensor.numel() > 0
        and dim % VECTOR == 0
        and last == 1
        and tensor.data_ptr() % 16 == 0
        and all(n == 1 or (s > 0 and s % VECTOR == 0) for n, s in zip(sizes, strides, strict=True))
    )


def describe(tensor: torch.Tensor, tokens: int, heads: int = 1) -> Any:
    """A TMA descriptor of [batch or blocks, tokens, heads, dim], which copies this many of each."""
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    strides = [stride or VECTOR for stride in row_strides(tensor)]
    layout = NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=4)
    return TensorDescriptor(
        tensor, list(tensor.shape), [*strides, 1], [1, tokens, heads, SLAB], layout
    )


def row_strides(tensor: torch.Tensor) -> list[int]:
    """The first three strides, with 0 for an axis of size 1, whose own may be anything."""
    return [0 if tensor.shape[axis] == 1 else tensor.stride(axis) for axis in range(3)]
