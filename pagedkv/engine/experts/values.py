"""The small bundles that experts take."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from pagedkv.engine.layers import Matrix


class ClampedGate(NamedTuple):
    """gpt-oss's activation. Gates and values take turns, and both are clamped at `limit`."""

    alpha: float
    limit: float

    def __call__(self, gate_up: Tensor) -> Tensor:
        gate = gate_up[..., ::2].clamp(max=self.limit)
        up = gate_up[..., 1::2].clamp(-self.limit, self.limit)
        return gate * (gate * self.alpha).sigmoid() * (up + 1)


class Experts(NamedTuple):
    """MLPs, end to end: transformers' tensors with their first two axes joined."""

    num_experts: int
    gate_up: Matrix  # [experts * 2 * inner, hidden]; each has its gates, then its values
    down: Matrix  # [experts * hidden, inner]
    gate_up_bias: Tensor | None = None  # contiguous [experts, outputs]
    down_bias: Tensor | None = None
    # From gate_up's outputs to down's inputs, if that is not SiLU(gates) * values.
    activation: Callable[[Tensor], Tensor] | None = None
    is_transposed: bool = False  # then both are [experts * inputs, outputs], and have no scales
    is_invariant: bool = False  # a token gets the same bits among any number of others

    def shape(self, matrix: Matrix) -> tuple[int, int]:
        """The outputs and inputs of one expert."""
        rows, columns = len(matrix.weight) // self.num_experts, matrix.weight.shape[1]
        return (columns, rows) if self.is_transposed else (rows, columns)


class Routing(NamedTuple):
    """A token takes the experts with the highest softmax of the router's logits."""

    num_choices: int
    normalises: bool  # whether the weights of those are scaled to add up to 1


class Choices(NamedTuple):
    """Both are [tokens, choices], and contiguous. A token's experts all differ."""

    experts: Tensor  # int32; -1 for none, which is all of a padding token's and no other's first
    weights: Tensor  # float32
