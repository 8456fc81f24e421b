"""The operators of `ops` in plain torch."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from pagedkv.engine.layers import Linear, Norm

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}


def rms_norm(x: Tensor, norm: Norm, gate: Tensor | None) -> Tensor:
    out = functional.rms_norm(x.float(), x.shape[-1:], norm.weight.float(), norm.eps)
    return (out if gate is None else apply_gate(gate, out, "silu")).to(x.dtype).contiguous()


def apply_gate(gate: Tensor, x: Tensor, activation: str) -> Tensor:
    return (ACTIVATIONS[activation](gate.float()) * x).to(x.dtype).contiguous()


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return apply_gate(gate, up, "silu")


def rotate(x: Tensor, norm: Norm | None, cos: Tensor, sin: Tensor) -> Tensor:
    heads = x.float() if norm is None else rms_norm(x.float(), norm, None)
    half, cos, sin = cos.shape[1], cos[:, None], sin[:, None]
    low, high, rest = heads.split([half, half, x.shape[2] - 2 * half], dim=2)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=2).to(x.dtype)


def run_experts(
    x: Tensor,
    choices: Tensor,
    shares: Tensor,
    up: Linear,
    down: Linear,
    activate: Callable[[Tensor], Tensor] | None,
) -> Tensor:
    """It reads the choices on the host."""
    out, choices = torch.zeros_like(x, dtype=torch.float32), choices.clamp(0, len(up.weight) - 1)
    for expert in choices.unique().tolist():
        tokens, ranks = torch.where(choices == expert)
        inner = _project(x[tokens], up, expert)
        inner = (activate or swiglu)(inner)
        out.index_add_(
            0, tokens, _project(inner, down, expert).float() * shares[tokens, ranks, None]
        )
    return out.to(x.dtype)


def _project(x: Tensor, experts: Linear, expert: int) -> Tensor:
    bias = None if experts.bias is None else experts.bias[expert]
    return functional.linear(x, experts.weight[expert], bias)
