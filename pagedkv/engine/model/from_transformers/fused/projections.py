"""Linear layers that read the same input, as one product if their weights lie end to end."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pagedkv.engine.layers import Linear, Matrix, Projection
from pagedkv.engine.model.from_transformers.fp8_modules import Fp8Module
from pagedkv.engine.model.from_transformers.fused import pending
from pagedkv.engine.model.from_transformers.fused.experts import are_experts
from pagedkv.engine.model.from_transformers.fused.probe import as_linear

SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
    ("in_proj_qkvz", "in_proj_ba"),
)
# Marks a layer that `lay_out` placed. A user's weights may lie end to end too, but can move again.
_LAID_OUT = "pagedkv_laid_out"


class Projections:
    def __init__(self, modules: Sequence[Any]) -> None:
        self._modules = modules
        self.joined = _join(modules)
        runs = [list(run) for _, run in itertools.groupby(modules, type)]  # some may be in fp8
        self._runs = [*map(Projections, runs)] if len(runs) > 1 else []

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        """From [..., inputs] to each layer's [tokens, outputs]."""
        if self._runs:
            return [out for run in self._runs for out in run(x)]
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
    for parent, names in itertools.product(model.modules(), SIBLINGS):
        modules = [getattr(parent, name, None) for name in names]
        modules = [each for each in modules if not isinstance(each, Fp8Module)]
        for parameters in _parameters(modules):
            end_to_end(parameters, parameters[0].device)
            for each in modules:
                setattr(each, _LAID_OUT, True)


def end_to_end(parameters: Sequence[Any], device: torch.device) -> None:
    joined = torch.cat([each.data for each in parameters]).to(device)
    for parameter, values in zip(parameters, joined.split([*map(len, parameters)]), strict=True):
        parameter.data = values


def _parameters(modules: Sequence[Any]) -> list[list[Tensor]]:
    """Their weights and any biases, or nothing if they cannot be one layer."""
    if not all(isinstance(as_linear(module), Linear) for module in modules):
        return []
    if len({(each.in_features, each.weight.dtype, each.bias is None) for each in modules}) != 1:
        return []
    names = ("weight",) if modules[0].bias is None else ("weight", "bias")
    return [[getattr(module, name) for module in modules] for name in names]


def _join(modules: Sequence[Any]) -> Projection | None:
    if len(modules) == 1:
        return as_linear(modules[0])
    first, are_fp8 = modules[0], all(isinstance(each, Fp8Module) for each in modules)
    if are_fp8:
        names = ("values", "scales") if first.bias is None else ("values", "scales", "bias")
        groups = [[getattr(module, name) for module in modules] for name in names]
    else:
        groups = _parameters(modules) if all(hasattr(x, _LAID_OUT) for x in modules) else []
    if not groups or not all(map(_lie_end_to_end, groups)):
        return None
    joined = [_as_one(group) for group in groups]
    if not are_fp8:
        return Linear(*joined)
    from pagedkv.engine.quantization.linear import Fp8Linear  # it needs Triton

    return Fp8Linear(Matrix(joined[0], joined[1], first.rounds_inputs), *joined[2:])


def _lie_end_to_end(tensors: Sequence[Tensor]) -> bool:
    return all(
        a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
        and a.data_ptr() + a.nbytes == b.data_ptr()
        for a, b in itertools.pairwise(tensors)
    )


def _as_one(tensors: Sequence[Tensor]) -> Tensor:
    shape = sum(map(len, tensors)), *tensors[0].shape[1:]
    return tensors[0].detach().as_strided(shape, (*shape[1:], 1))
