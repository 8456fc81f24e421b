"""Linear layers that read the same input, as one product if their weights lie end to end."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pagedkv.engine.layers import Linear
from pagedkv.engine.model.from_transformers.fused import pending
from pagedkv.engine.model.from_transformers.fused.experts import are_experts
from pagedkv.engine.model.from_transformers.fused.probe import as_linear

_SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
    ("in_proj_qkvz", "in_proj_ba"),
)


class Projections:
    def __init__(self, modules: Sequence[Any]) -> None:
        self._modules = modules
        self.joined = _join(modules)

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        """From [..., inputs] to each layer's [tokens, outputs]."""
        if self.joined is None:
            return [module(x).flatten(0, -2) for module in self._modules]
        widths = [module.out_features for module in self._modules]
        return pending.project(x, self.joined).split_with_sizes(widths, dim=1)


def lay_out(model: nn.Module) -> None:
    """Move weights to where products read them fastest. Not for a user's object.

    Siblings' weights become one tensor, and transposed experts get contiguous rows. Names and
    shapes stay as they are.
    """
    for module in model.modules():
        if are_experts(module) and module.is_transposed:
            for parameter in (each for each in module.parameters() if each.ndim == 3):
                parameter.data = parameter.data.mT.contiguous().mT
    for parent, names in itertools.product(model.modules(), _SIBLINGS):
        modules = [getattr(parent, name, None) for name in names]
        for parameters in _parameters(modules):
            rows = torch.cat([each.data for each in parameters]).split(list(map(len, parameters)))
            for parameter, values in zip(parameters, rows, strict=True):
                parameter.data = values


def _parameters(modules: Sequence[Any]) -> list[list[Tensor]]:
    """Their weights and any biases, or nothing if they cannot be one layer."""
    if any(as_linear(module) is None for module in modules):
        return []
    if len({(each.in_features, each.weight.dtype, each.bias is None) for each in modules}) > 1:
        return []
    names = ("weight",) if modules[0].bias is None else ("weight", "bias")
    return [[getattr(module, name) for module in modules] for name in names]


def _join(modules: Sequence[Any]) -> Linear | None:
    if len(modules) == 1:
        return as_linear(modules[0])
    joined = []
    for parameters in _parameters(modules):
        for a, b in itertools.pairwise(parameters):
            is_one_storage = a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
            if not is_one_storage or a.data_ptr() + a.nbytes != b.data_ptr():
                return None
        first = parameters[0].detach()
        shape = sum(map(len, parameters)), *first.shape[1:]
        joined.append(first.as_strided(shape, (*shape[1:], 1)))
    return Linear(*joined) if joined else None
