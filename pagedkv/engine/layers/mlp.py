"""The usual feed-forward block."""

from typing import NamedTuple

from torch import Tensor

from pagedkv.engine.layers.protocols import Projection
from pagedkv.engine.layers.values import Norm


class GatedMLP(NamedTuple):
    """A `FeedForward` that projects SiLU(gate) * values down again."""

    gate_up: Projection
    down: Projection

    def __call__(
        self, update: Tensor, residual: Tensor, norm: Norm, slots: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        activations, total = self.gate_up.after_norm(update, residual, norm, gated=True)
        return self.down.parts(activations), total
