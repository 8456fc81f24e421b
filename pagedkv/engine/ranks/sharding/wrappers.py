"""Modules that take the place of a transformers model's own, and talk to the other ranks."""

from typing import Any

import torch
from torch import Tensor, nn

from pagedkv.engine.layers import Linear, Projection
from pagedkv.engine.model.from_transformers.fused import pending
from pagedkv.engine.model.from_transformers.fused.probe import ProjectingModule
from pagedkv.engine.ranks.collectives import Collectives
from pagedkv.engine.ranks.sharding.cuts import Cut, share_of
from pagedkv.engine.ranks.sharding.layers import Summed, join_outputs


class SummedLinear(ProjectingModule):
    """Takes this rank's share of the inputs."""

    def __init__(self, whole: nn.Linear, size: int, ranks: Collectives) -> None:
        super().__init__()
        self.in_features, self.out_features, self._ranks = size, whole.out_features, ranks
        self.weight = own_copy(Cut(1, ranks.rank * size, size).of(whole.weight))
        self.bias = None if whole.bias is None else added_once(whole.bias, ranks)

    def projection(self) -> Projection:
        return Summed(Linear(self.weight, self.bias), self._ranks)

    def forward(self, x: Tensor) -> Tensor:
        return self._ranks.sum(nn.functional.linear(x, self.weight, self.bias).contiguous())


class _Around(nn.Module):
    """To the model's code it has the attributes of the module inside."""

    def __init__(self, own: nn.Module, ranks: Collectives) -> None:
        super().__init__()
        self.own, self._ranks = own, ranks

    def __getattr__(self, name: str) -> Any:
        if name == "own" or name.startswith("_"):
            return super().__getattr__(name)
        return getattr(self.own, name)


class GatheredLinear(_Around):
    """Computes a share of the outputs, and returns them all."""

    def __init__(self, whole: nn.Linear, ranks: Collectives) -> None:
        super().__init__(whole, ranks)
        self.out_features, size = whole.out_features, share_of(whole.out_features, ranks.size)
        cut_outputs(whole, Cut(0, ranks.rank * size, size))

    def forward(self, x: Tensor) -> Tensor:
        return join_outputs(pending.evaluate(self.own(x)), self.out_features, self._ranks)


class SplittingLinear(_Around):
    """Takes all inputs, and multiplies a share of them."""

    def __init__(self, whole: nn.Linear, ranks: Collectives) -> None:
        size = share_of(whole.in_features, ranks.size)
        super().__init__(SummedLinear(whole, size, ranks), ranks)
        self.in_features, self._cut = whole.in_features, Cut(1, ranks.rank * size, size)

    def forward(self, x: Tensor) -> Tensor:
        own = self._cut.of(x.flatten(0, -2)).clone(memory_format=torch.contiguous_format)
        return self.own(own.view(*x.shape[:-1], -1))


class SummedMixture(_Around):
    """Every expert, with a share of its width."""

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._ranks.sum(self.own(*args, **kwargs).contiguous())


def cut_outputs(linear: nn.Linear, cut: Cut) -> None:
    linear.weight, linear.out_features = own_copy(cut.of(linear.weight)), cut.size
    if linear.bias is not None:
        linear.bias = own_copy(cut.of(linear.bias))


def added_once(bias: Tensor, ranks: Collectives) -> nn.Parameter:
    """For a bias of what the ranks add up."""
    return own_copy(bias if ranks.rank == 0 else torch.zeros_like(bias))


def own_copy(values: Tensor) -> nn.Parameter:
    """A copy, so that the whole can be freed."""
    copy = values.detach().clone(memory_format=torch.contiguous_format)
    return nn.Parameter(copy, requires_grad=False)
