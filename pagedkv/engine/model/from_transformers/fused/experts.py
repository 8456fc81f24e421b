"""Experts that transformers runs by its own batched code.

That code launches some twenty kernels, and outside bfloat16 on Hopper it either syncs with the host
or copies an expert's weights for each token.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from transformers.integrations import moe

from pagedkv.engine.experts import ClampedGate, Experts, run_experts
from pagedkv.engine.layers import Matrix
from pagedkv.engine.layers.reference import silu_multiply
from pagedkv.engine.model.from_transformers import passes
from pagedkv.engine.model.from_transformers.fp8_modules import Fp8Experts
from pagedkv.engine.model.from_transformers.fused import pending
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

Activation = Callable[[Tensor], Tensor] | None


class FusedExperts(NamedTuple):
    experts: Callable[[], Experts]  # views kept from before would miss `weight.data = new`

    def __call__(self, x: Tensor, choices: Tensor, shares: Tensor) -> Tensor:
        slots = passes.engine_pass().slots
        if slots is not None and len(slots) != len(x):  # its rows are not the step's tokens
            slots = None
        x, choices, shares = pending.evaluate([x, choices, shares])
        return run_experts(x, choices, shares, self.experts(), slots)


def prove_experts(module: Any, calls: list[Call]) -> FusedExperts:
    if isinstance(module, Fp8Experts):
        return FusedExperts(module.experts)
    activation = prove_form(module)
    for args, kwargs, _ in calls:
        require(len(args) == 3 and not kwargs and all(each.ndim == 2 for each in args))
        require(all(weight.dtype == args[0].dtype for weight in module.parameters()))
    _as_experts(module, activation)
    return FusedExperts(functools.partial(_as_experts, module, activation))


def are_experts(module: Any) -> bool:
    return getattr(type(module).forward, "__globals__", None) is vars(moe)


def look_like_experts(module: nn.Module) -> bool:
    """Some models' experts have a forward pass of their own."""
    return are_experts(module) or "Experts" in type(module).__name__


def weight_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def prove_form(module: Any) -> Activation:
    """The `activation` with which `Experts` computes what the module does."""
    require(are_experts(module) and module.config._experts_implementation in _BATCHED)
    require(not getattr(module, "has_post_expert_norm", False))
    weights = list(module.parameters())
    require(len(weights) == (4 if module.has_bias else 2))
    activation = _gate(module) if module.has_gate else module.act_fn
    _compare(module, activation)
    return activation


def _as_experts(module: Any, activation: Activation) -> Experts:
    names = weight_names(module)
    weights = [getattr(module, name) for name in names]
    biases = [getattr(module, f"{name}_bias") if module.has_bias else None for name in names]
    require(all(is_dense(each) for each in biases if each is not None))
    is_flipped = not all(map(is_dense, weights))  # as `lay_out` leaves transposed ones
    require(not is_flipped or all(is_dense(each, flipped=True) for each in weights))
    stacks = (each.detach().mT if is_flipped else each.detach() for each in weights)
    gate_up, down = (Matrix(each.flatten(0, 1)) for each in stacks)
    is_transposed = module.is_transposed != is_flipped
    return Experts(len(weights[0]), gate_up, down, biases[0], biases[1], activation, is_transposed)


def _gate(module: Any) -> Activation:
    """One that the kernels have, or else the module's own."""
    probe, gate = Probe(module, module.down_proj.dtype), module._apply_gate
    gate_up = probe.random(16, 2 * PROBE_WIDTH)
    with contextlib.suppress(UnknownFormError):
        # No probe can prove a clamp, so this one must be known by name as well.
        if getattr(gate, "__qualname__", None) == "GptOssExperts._apply_gate":
            clamped = ClampedGate(float(module.alpha), float(module.limit))
            require_close(gate(gate_up * clamped.limit), clamped(gate_up * clamped.limit))
            return cast(Activation, clamped)
        probe.twin.forward = gate
        require_close(probe.run(gate_up), silu_multiply(gate_up))
        return None
    return gate


def _compare(module: Any, activation: Activation) -> None:
    """Only the gate is the model's own code. So small weights show the rest."""
    probe = Probe(module, torch.float32)
    twin: Any = probe.twin
    twin._parameters = {}
    for name, weight in module._parameters.items():
        outputs = PROBE_WIDTH * (2 if name.startswith("gate_up") else 1)
        shape = (outputs, PROBE_WIDTH)[: weight.ndim - 1][:: -1 if module.is_transposed else 1]
        values = probe.random(len(weight), *shape) / PROBE_WIDTH**0.5
        twin._parameters[name] = nn.Parameter(values, requires_grad=False)
    choices = torch.arange(6).view(3, 2) % len(module.down_proj)
    inputs = probe.random(3, PROBE_WIDTH), choices, probe.random(3, 2)
    try:
        found, ours = twin.forward(*inputs), run_experts(*inputs, _as_experts(twin, activation))
    except Exception as error:  # a gate may need the real sizes, or tensors of its own
        raise UnknownFormError from error
    require_close(found, ours)
