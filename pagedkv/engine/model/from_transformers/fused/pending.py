"""Tensors that are computed when they are first read, so that their reader can fuse them.

A layer's own code runs `norm(residual + o_proj(x))` and hands that to its MLP. Our modules give it
pending tensors, and so the MLP finds the product, the sum and the norm still to do. Any other use
computes the value and goes on with that, so the form of a layer decides only its speed.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pagedkv.engine import layers
from pagedkv.engine.layers import Norm, Projection
from pagedkv.engine.model.from_transformers.fused import ops


class Pending(Tensor):
    """`compute(*operands)`. It lets go of its operands once it has its value."""

    # Plain attributes, since to read those of a tensor would count as a use.
    shape: Any = None
    dtype: Any = None
    device: Any = None
    compute: Callable[..., Tensor] | None
    operands: tuple[Any, ...]
    value: Tensor

    @staticmethod
    def of(like: Tensor, width: int, compute: Callable[..., Tensor], *operands: Any) -> "Pending":
        shape, dtype, device = torch.Size((*like.shape[:-1], width)), like.dtype, like.device
        self = Tensor._make_wrapper_subclass(Pending, shape, dtype=dtype, device=device)
        vars(self).update(shape=shape, dtype=dtype, device=device)
        self.compute, self.operands = compute, operands
        return self

    def settle(self, value: Tensor) -> None:
        self.value, self.compute, self.operands = value.reshape(self.shape), None, ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.dropout and not kwargs["training"]:
            return args[0]
        if len(args) == 2 and not kwargs:
            a, b = args
            is_sum = func is Tensor.add and isinstance(b, Tensor) and _are_alike(a, b)
            if is_sum or (func is Tensor.mul and isinstance(b, float)):
                return cls.of(a, a.shape[-1], _add if is_sum else _scale, a, b)
        return func(*evaluate(args), **evaluate(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return func(*evaluate(args), **evaluate(kwargs or {}))


def evaluate(x: Any) -> Any:
    """`x`, with values in place of the pending tensors in it."""
    if isinstance(x, Pending):
        if x.compute is not None:
            x.settle(x.compute(*x.operands))
        return x.value
    if type(x) in (list, tuple):
        return type(x)(map(evaluate, x))
    return {key: evaluate(each) for key, each in x.items()} if type(x) is dict else x


def linear(x: Tensor, projection: Projection, *, defer: bool = False) -> Tensor:
    if defer:
        return Pending.of(x, len(projection.weight), linear, x, projection)
    return layers.linear(_rows(x), projection).view(*x.shape[:-1], len(projection.weight))


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    if isinstance(x, Pending):
        return Pending.of(x, x.shape[-1], _normalise, x, norm)
    return ops.rms_norm(x, norm)


def project(x: Tensor, projection: Projection, *, gated: bool = False) -> Tensor:
    """[tokens, outputs], as by `norm_linear`. The sum and the norm that `x` awaits are fused."""
    if _awaits(x, _normalise) and _awaits(x.operands[0], _add):  # type: ignore[attr-defined]
        total, norm = x.operands  # type: ignore[attr-defined]
        out, value = layers.norm_linear(*_terms(total), norm, projection, gated=gated)
        total.settle(value)
        return out
    out = layers.linear(_rows(x), projection)
    if not gated:
        return out
    gate, up = out.chunk(2, dim=1)
    return ops.apply_gate(gate, up, "silu")


def _normalise(x: Pending, norm: Norm) -> Tensor:
    if not _awaits(x, _add):
        return ops.rms_norm(evaluate(x), norm)
    normed, total = layers.add_rms_norm(*_terms(x), norm)
    x.settle(total)
    return normed


def _terms(total: Pending) -> tuple[Tensor, Tensor]:
    """The `update` and `residual` of a sum."""
    residual, update = total.operands
    if _awaits(residual, linear):
        residual, update = update, residual
    if _awaits(update, linear):
        x, projection = update.operands
        return layers.linear_parts(_rows(x), projection), _rows(residual)
    return _rows(update)[None], _rows(residual)


def _add(a: Tensor, b: Tensor) -> Tensor:
    return evaluate(a) + evaluate(b)


def _scale(x: Tensor, factor: float) -> Tensor:
    return evaluate(x) * factor


def _awaits(x: Tensor, compute: Callable[..., Tensor]) -> bool:
    return isinstance(x, Pending) and x.compute is compute


def _are_alike(a: Tensor, b: Tensor) -> bool:
    return (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)


def _rows(x: Tensor) -> Tensor:
    return evaluate(x).reshape(-1, x.shape[-1])
