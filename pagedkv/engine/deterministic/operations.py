"""torch's operations that sum, each with one order for any number of rows."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pagedkv.engine.deterministic.probe import cancelling

CPU_TILE = 16  # tokens in each of a CPU's products


def one_by_one(func: Any, args: Any, kwargs: Any) -> Any:
    """A pointwise function by its routine for single elements, which strided tensors get."""

    def strided(x: Any) -> Any:
        return x.new_empty(*x.shape, 2)[..., 0].copy_(x) if isinstance(x, Tensor) else x

    result = func(*map(strided, args), **kwargs)
    return args[0].copy_(result) if func._schema.arguments[0].is_write else result


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.ndim == 1:
        return linear(x, weight[None], bias)[..., 0]
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    if weight.shape[1] == 1:  # as in RoPE's angles, where the tokens are the weight
        out = rows * weight.T
    elif not rows.numel() or not len(weight):
        out = rows.new_zeros(len(rows), len(weight))
    elif x.is_cuda:
        from pagedkv.engine.deterministic import products  # needs Triton

        out = products.linear(_aligned(rows), _aligned(weight))
    else:
        size = _cpu_tile(weight.shape, weight.stride(), weight.dtype, torch.get_num_threads())
        padded = functional.pad(rows, (0, 0, 0, -len(rows) % size))
        tiles = [functional.linear(_aligned(tile), weight) for tile in padded.split(size)]
        out = torch.cat(tiles)[: len(rows)]
    out = out.reshape(*x.shape[:-1], len(weight))
    return out if bias is None else out + bias


@functools.cache
def _cpu_tile(shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype, threads: int) -> int:
    """Equal shapes take equal code. But some libraries sum otherwise at some places in a tile."""
    like = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    x, weight = cancelling(CPU_TILE, like)
    if strides[1] != 1:
        weight = weight.T.contiguous().T
    moved = functional.linear(x.roll(1, 0), weight)
    return CPU_TILE if torch.equal(moved, functional.linear(x, weight).roll(1, 0)) else 1


def _aligned(x: Tensor) -> Tensor:
    is_fine = x.is_contiguous() and x.data_ptr() % 64 == 0
    return x if is_fine else x.clone(memory_format=torch.contiguous_format)


def _addmm(bias: Tensor, x: Tensor, matrix: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    out = (_bmm(x, matrix) if x.ndim == 3 else linear(x, matrix.T)) * alpha
    return out + bias * beta if beta else out


def _bmm(x: Tensor, matrices: Tensor) -> Tensor:
    return torch.stack([linear(rows, matrix.T) for rows, matrix in zip(x, matrices, strict=True)])


def _sum(
    x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None, divides: bool = False
) -> Tensor:
    dims = sorted(each % x.ndim for each in dim or range(x.ndim)) if x.ndim else []
    kept = [each for each in range(x.ndim) if each not in dims]
    width = math.prod(x.shape[each] for each in dims)
    out = _row_sums(_widened(x.permute(kept + dims)).reshape(*(x.shape[k] for k in kept), width))
    if keepdim:
        out = out.reshape([1 if each in dims else size for each, size in enumerate(x.shape)])
    return (out / width if divides else out).to(dtype or x.dtype)


def _row_sums(x: Tensor) -> Tensor:
    """Add the halves of the last axis until one value is left."""
    if x.is_cuda and x.dtype == torch.float32 and x.numel():
        from pagedkv.engine.deterministic.row_sums import row_sums  # needs Triton

        return row_sums(_aligned(x))
    x = functional.pad(x, (0, (1 << max(x.shape[-1] - 1, 0).bit_length()) - x.shape[-1]))
    while x.shape[-1] > 1:
        x = torch.add(*x.chunk(2, -1))
    return x[..., 0].contiguous()


def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    weights = (_widened(x) - x.amax(dim, keepdim=True)).exp()
    return (weights / _sum(weights, [dim], True)).to(torch.float32 if half_to_float else x.dtype)


def _rms_norm(x: Tensor, shape: Sequence[int], weight: Any = None, eps: Any = None) -> Tensor:
    wide, dims = _widened(x), range(-len(shape), 0)
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    out = wide / (_sum(wide * wide, dims, True, divides=True) + eps).sqrt()
    return (out if weight is None else out * weight).to(x.dtype)


def _layer_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    wide = _widened(x)
    centred = wide - _sum(wide, range(-len(shape), 0), True, divides=True)
    out = _rms_norm(centred, shape, weight, eps)
    return (out if bias is None else out + bias).to(x.dtype)


def _topk(
    x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    """Of equal values it takes the first."""
    values, indices = x.sort(dim=dim, descending=largest, stable=True)
    return values.narrow(dim, 0, k).contiguous(), indices.narrow(dim, 0, k).contiguous()


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "linear": linear,
    "mm": lambda x, matrix: linear(x, matrix.T),
    "mv": linear,
    "addmm": _addmm,
    "baddbmm": _addmm,
    "bmm": _bmm,
    "sum": _sum,
    "mean": functools.partial(_sum, divides=True),
    "_softmax": _softmax,
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
    "topk": _topk,
}
