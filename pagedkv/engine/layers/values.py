"""The small bundles of tensors that layers take."""

from typing import NamedTuple

from torch import Tensor

Scale = float | Tensor | None


class Dense(NamedTuple):
    """A projection's parameters, both contiguous."""

    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None


class Norm(NamedTuple):
    """An RMSNorm's parameters."""

    weight: Tensor
    eps: float


class Rope(NamedTuple):
    """How to turn a step's queries and keys: normalise each head if asked, then rotate it.

    Element i of a head is paired with element i + head_dim / 2, as in Hugging Face checkpoints.
    """

    cos: Tensor  # [tokens, head_dim / 2], float32, contiguous
    sin: Tensor
    q_norm: Norm | None = None
    k_norm: Norm | None = None
