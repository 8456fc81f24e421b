"""The operators of `ops` in plain torch."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from pagedkv.engine.layers import Norm, reference

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}


def rms_norm(x: Tensor, norm: Norm, gate: Tensor | None) -> Tensor:
    out = reference.rms_norm(x.float(), norm)
    return (out if gate is None else apply_gate(gate, out, "silu")).to(x.dtype).contiguous()


def apply_gate(gate: Tensor, x: Tensor, activation: str) -> Tensor:
    return (ACTIVATIONS[activation](gate.float()) * x).to(x.dtype).contiguous()


def rotate(x: Tensor, norm: Norm | None, cos: Tensor, sin: Tensor) -> Tensor:
    heads = x.float() if norm is None else rms_norm(x.float(), norm, None)
    turned, rest = heads.tensor_split([2 * cos.shape[1]], dim=2)
    turned = reference.rotate(turned, cos[:, None], sin[:, None], None)
    return torch.cat([turned, rest], dim=2).to(x.dtype)
