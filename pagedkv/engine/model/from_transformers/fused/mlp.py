"""A gated MLP: down(activation(gate(x)) * up(x))."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pagedkv.engine.model.from_transformers.fused import ops, pending
from pagedkv.engine.model.from_transformers.fused.probe import Call, Probe, require, require_close
from pagedkv.engine.model.from_transformers.fused.projections import Projections


class FusedMLP(NamedTuple):
    gate_up: Projections
    activation: str
    down: nn.Module

    def __call__(self, x: Tensor) -> Tensor:
        if self.activation == "silu" and self.gate_up.joined is not None:
            activations = pending.project(x, self.gate_up.joined, gated=True)
        else:
            activations = _activate(self.gate_up(x), self.activation)
        return self.down(activations.view(*x.shape[:-1], activations.shape[1]))


def prove_mlp(module: nn.Module, calls: list[Call]) -> FusedMLP:
    for args, kwargs, output in calls:
        require(len(args) == 1 and not kwargs and isinstance(output, Tensor))
        require(isinstance(args[0], Tensor) and args[0].is_floating_point() and args[0].ndim > 1)
        require(all(weight.dtype == args[0].dtype for weight in module.parameters()))
    probe = Probe(module, calls[0].args[0].dtype)
    x = probe.random(*calls[0].args[0].shape)
    first, down = probe.ends(x, probe.run(x))
    outputs = [use.output.flatten(0, -2) for use in first]
    width = down.input.shape[-1]
    require([each.shape[1] for each in outputs] in ([width, width], [2 * width]))
    found = down.input.flatten(0, -2)
    require(down.input.shape[:-1] == x.shape[:-1])
    activation = min(ops.ACTIVATIONS, key=lambda name: torch.dist(found, _activate(outputs, name)))
    require_close(found, _activate(outputs, activation))
    return FusedMLP(Projections([use.module for use in first]), activation, down.module)


def _activate(outputs: Sequence[Tensor], activation: str) -> Tensor:
    gate, up = outputs if len(outputs) == 2 else outputs[0].chunk(2, dim=1)
    return ops.apply_gate(gate, up, activation)
