"""Experts that transformers runs by its own batched code.

That code launches some twenty kernels, and outside bfloat16 on Hopper it either syncs with the host
or copies an expert's weights for each token.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.integrations import moe

from pagedkv.engine.layers import Linear
from pagedkv.engine.model.from_transformers.fused import ops, pending, reference
from pagedkv.engine.model.from_transformers.fused.probe import (
    Call,
    Probe,
    UnknownFormError,
    is_dense,
    require,
    require_close,
)

_BATCHED = ("auto", "batched_mm", "grouped_mm")
PROBE_WIDTH = 8


class FusedExperts(NamedTuple):
    up: Linear  # [experts, outputs, inputs]
    down: Linear
    activate: Callable[[Tensor], Tensor] | None  # `None` for SiLU(first half) * second half

    def __call__(self, x: Tensor, choices: Tensor, shares: Tensor) -> Tensor:
        return ops.run_experts(pending.evaluate(x), choices, shares, *self)


def prove_experts(module: Any, calls: list[Call]) -> FusedExperts:
    require(getattr(type(module).forward, "__globals__", None) is vars(moe))
    require(module.config._experts_implementation in _BATCHED)
    require(not getattr(module, "has_post_expert_norm", False))
    weights = list(module.parameters())
    require(all(map(is_dense, weights)) and len(weights) == (4 if module.has_bias else 2))
    for args, kwargs, _ in calls:
        require(len(args) == 3 and not kwargs and all(each.ndim == 2 for each in args))
        require(all(weight.dtype == args[0].dtype for weight in weights))

    activate = module._apply_gate if module.has_gate else module.act_fn
    if module.has_gate and _is_swiglu(module):
        activate = None
    _compare(module, activate)
    return FusedExperts(*_linears(module), activate)


def _linears(module: Any) -> tuple[Linear, Linear]:
    linears = []
    for name in "gate_up_proj" if module.has_gate else "up_proj", "down_proj":
        weight, bias = getattr(module, name), getattr(module, f"{name}_bias", None)
        linears.append(Linear(weight.detach().mT if module.is_transposed else weight, bias))
    return linears[0], linears[1]


def _is_swiglu(module: Any) -> bool:
    probe = Probe(module)
    probe.twin.forward = module._apply_gate
    gate_up = probe.random(3, 2 * PROBE_WIDTH)
    try:
        require_close(probe.run(gate_up), reference.swiglu(gate_up))
    except UnknownFormError:
        return False
    return True


def _compare(module: Any, activate: Callable[[Tensor], Tensor] | None) -> None:
    """Only the gate is the model's own code, and it is kept. So small weights show the rest."""
    probe = Probe(module)
    twin: Any = probe.twin
    twin._parameters = {}
    for name, weight in module._parameters.items():
        outputs = PROBE_WIDTH * (2 if name.startswith("gate_up") else 1)
        shape = (outputs, PROBE_WIDTH)[: weight.ndim - 1][:: -1 if module.is_transposed else 1]
        twin._parameters[name] = probe.random(len(weight), *shape) / PROBE_WIDTH**0.5
    choices = torch.arange(6).view(3, 2) % len(module.down_proj)
    inputs = probe.random(3, PROBE_WIDTH), choices, probe.random(3, 2)
    try:
        found, ours = twin.forward(*inputs), FusedExperts(*_linears(twin), activate)(*inputs)
    except Exception as error:  # a gate may need the real sizes, or tensors of its own
        raise UnknownFormError from error
    require_close(found, ours)
