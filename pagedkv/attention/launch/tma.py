"""Describing tensors to TMA, Hopper's copy engine."""

import math
from typing import Any

import torch

from pagedkv.attention.kernels.hopper.fence import FENCE

VECTOR = 8  # 16-bit values in the 16 bytes to which TMA and our stores need alignment
SLAB = 64  # and in one 128-byte swizzle, the widest that one TMA copy moves
_LONGEST = 2**31 - 2**16  # of an axis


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
    strides = [stride or VECTOR for stride in row_strides(tensor)]
    return _descriptor(tensor, list(tensor.shape), [*strides, 1], [1, tokens, heads, SLAB])


def describe_fenced(cache: torch.Tensor, tokens: int) -> Any:
    """A descriptor whose copies can end at any token. `fence.py` says how."""
    token, head = cache.stride(1), row_strides(cache)[2] or VECTOR
    shape = [_LONGEST, _LONGEST, FENCE.value, *cache.shape[2:]]
    strides = [2**64 // FENCE.value - token, token // fence_steps(cache)[1], token, head, 1]
    return _descriptor(cache, shape, strides, [1, 1, tokens, 1, SLAB])


def fence_steps(cache: torch.Tensor) -> tuple[int, int]:
    """The strides of a block and of a token, in the largest unit that divides both."""
    block, token = row_strides(cache)[0], cache.stride(1)
    unit = math.gcd(block, token)
    return block // unit, token // unit


def can_fence(cache: torch.Tensor) -> bool:
    """Whether one axis reaches every token of this tileable cache."""
    if not 0 < cache.stride(1) < FENCE.value or cache.stride(1) % VECTOR:
        return False
    block, token = fence_steps(cache)
    return (len(cache) - 1) * block + cache.shape[1] * token < _LONGEST


def row_strides(tensor: torch.Tensor) -> list[int]:
    """The first three strides, with 0 for an axis of size 1, whose own may be anything."""
    return [0 if tensor.shape[axis] == 1 else tensor.stride(axis) for axis in range(3)]


def _descriptor(tensor: torch.Tensor, shape: list[int], strides: list[int], box: list[int]) -> Any:
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    layout = NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=len(shape))
    return TensorDescriptor(tensor, shape, strides, box, layout)
