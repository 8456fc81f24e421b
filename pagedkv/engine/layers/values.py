"""The small bundles of tensors that layers take."""

from typing import NamedTuple

from torch import Tensor

Scale = float | Tensor | None

SCALE_BLOCK = 128  # columns of an fp8 matrix that share a scale, unless a whole row does


class Dense(NamedTuple):
    """A projection's parameters, both contiguous."""

    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None


class Matrix(NamedTuple):
    """A contiguous weight, in the model's dtype or in fp8 with scales."""

    weight: Tensor  # [rows, columns]
    scales: Tensor | None = None  # float32 [rows / those that share one, 1 or blocks of columns]
    rounds_inputs: bool = False  # whether many tokens may be quantised too

    def rows(self, start: int, stop: int) -> "Matrix":
        """A view. Rows that share a scale must stay together."""
        scales = self.scales
        if scales is not None:
            step = len(self.weight) // len(scales)
            scales = scales[start // step : stop // step]
        return Matrix(self.weight[start:stop], scales, self.rounds_inputs)

    def constants(self) -> dict[str, int]:
        """What the kernels need to find a weight's scale."""
        num_rows, num_columns = self.weight.shape
        scale_rows, blocks = (num_rows, 1) if self.scales is None else self.scales.shape
        return {"K": num_columns, "SCALE_ROWS": num_rows // scale_rows, "SCALE_BLOCKS": blocks}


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
