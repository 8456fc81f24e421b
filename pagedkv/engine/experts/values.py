"""The small bundles that experts take."""

from typing import NamedTuple

from torch import Tensor

from pagedkv.engine.layers import Matrix


class Experts(NamedTuple):
    """Gated MLPs, end to end: transformers' tensors with their first two axes joined."""

    num_experts: int
    gate_up: Matrix  # [experts * 2 * inner, hidden]; each has its gates, then its values
    down: Matrix  # [experts * hidden, inner]

    @property
    def hidden_size(self) -> int:
        return self.gate_up.weight.shape[1]

    @property
    def inner_size(self) -> int:
        return self.down.weight.shape[1]


class Routing(NamedTuple):
    """A token takes the experts with the highest softmax of the router's logits."""

    num_choices: int
    normalises: bool  # whether the weights of those are scaled to add up to 1


class Choices(NamedTuple):
    """Both are [tokens, choices], and contiguous. A token's experts all differ."""

    experts: Tensor  # int32; all -1 for a padding token
    weights: Tensor  # float32
