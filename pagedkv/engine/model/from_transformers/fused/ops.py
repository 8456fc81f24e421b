"""The layers that only other people's models need: a kernel on a GPU, and plain torch elsewhere.

Inputs may have any strides, and results are contiguous.
"""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from pagedkv.engine.layers import Linear, Norm
from pagedkv.engine.model.from_transformers.fused import reference
from pagedkv.gpu import runtime

ACTIVATIONS = tuple(reference.ACTIVATIONS)


def rms_norm(x: Tensor, norm: Norm, gate: Tensor | None = None) -> Tensor:
    """Normalise the last axis, and multiply by SiLU(`gate`) if there is one."""
    return implementation(x.device).rms_norm(x, norm, gate)


def apply_gate(gate: Tensor, x: Tensor, activation: str) -> Tensor:
    """activation(`gate`) * `x`."""
    return implementation(x.device).apply_gate(gate, x, activation)


def rotate(x: Tensor, norm: Norm | None, cos: Tensor, sin: Tensor) -> Tensor:
    """As `Rope`, but only the first 2 * `cos.shape[1]` values of each head are rotated."""
    return implementation(x.device).rotate(x, norm, cos, sin)


def run_experts(
    x: Tensor,
    choices: Tensor,
    shares: Tensor,
    up: Linear,
    down: Linear,
    activate: Callable[[Tensor], Tensor] | None,
) -> Tensor:
    """For each token of `x`, the sum of share * down(activate(up(x))) over its experts.

    `choices` and `shares` are [tokens, choices]. A weight is [experts, outputs, inputs], and is
    contiguous or the transpose of that. Without `activate`, it is SiLU(first half) * second half.
    """
    return implementation(x.device).run_experts(x, choices, shares, up, down, activate)


@functools.cache
def implementation(device: torch.device) -> ModuleType:
    if runtime.has_triton(device):
        return importlib.import_module("pagedkv.engine.model.from_transformers.fused.launch")
    return reference
