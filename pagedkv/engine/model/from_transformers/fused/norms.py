"""RMSNorm: with a weight or with 1 + weight, and with or without a gate."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pagedkv.engine.layers import Norm
from pagedkv.engine.model.from_transformers import passes
from pagedkv.engine.model.from_transformers.fused import ops, pending
from pagedkv.engine.model.from_transformers.fused.probe import (
    Call,
    Probe,
    is_dense,
    require,
    require_close,
)


class FusedNorm(NamedTuple):
    weight: Tensor
    eps: float
    adds_one: bool

    def __call__(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        if gate is None:
            return pending.rms_norm(x, self.norm())
        return ops.rms_norm(pending.evaluate(x), self.norm(), pending.evaluate(gate))

    def norm(self) -> Norm:
        if self.adds_one:
            return Norm(passes.engine_pass().derived[id(self.weight)], self.eps)
        return Norm(self.weight, self.eps)


def prove_norm(module: Any, calls: list[Call]) -> FusedNorm:
    weight = module._parameters.get("weight")
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    require(weight is not None and is_dense(weight) and weight.ndim == 1)
    require(isinstance(eps, float) and eps > 0)
    assert isinstance(eps, float)
    for args, kwargs, output in calls:
        require(not kwargs and len(args) == len(calls[0].args) and len(args) in (1, 2))
        require(all(isinstance(each, Tensor) for each in (*args, output)))
        require(all(each.shape == output.shape for each in args) and output.ndim > 1)
        require(output.dtype == args[0].dtype and output.shape[-1] == len(weight))
        require(output.numel())

    probe = Probe(module, calls[0].args[0].dtype)
    drawn = probe.random(len(weight))
    vars(probe.twin)["_parameters"] = module._parameters | {"weight": drawn}
    x, *gate = (probe.random(*each.shape) for each in calls[0].args)
    x.view(-1, len(weight))[0] *= eps**0.5  # so that eps shows
    found = probe.run(x, *gate)
    plain, plus_one = (ops.rms_norm(x, Norm(each, eps), *gate) for each in (drawn, drawn + 1))
    adds_one = bool((found - plus_one).norm() < (found - plain).norm())
    require_close(found, plus_one if adds_one else plain)
    return FusedNorm(weight, eps, adds_one)


def adding_one(norms: Iterable[FusedNorm]) -> Callable[[], dict[int, Tensor]]:
    """What works out 1 + weight in float32 for all norms that need it, by their weights' ids.

    It runs in each step, so that a change to a weight is seen. It runs first, because a fused
    kernel reads its weights before the kernel ahead of it has ended.
    """
    weights = [norm.weight for norm in norms if norm.adds_one]
    ids, widths = list(map(id, weights)), list(map(len, weights))

    def run() -> dict[int, Tensor]:
        if not weights:
            return {}
        return dict(zip(ids, torch.cat(weights).float().add_(1).split(widths), strict=True))

    return run


Norms = dict[nn.Module, FusedNorm]
