"""Layers whose result the ranks make together."""

from typing import NamedTuple

import torch
from torch import Tensor

from pagedkv.engine.layers import FeedForward, Norm, Projection
from pagedkv.engine.ranks.collectives import Collectives


class Summed(NamedTuple):
    """A `Projection` of this rank's share of the inputs."""

    own: Projection
    ranks: Collectives

    @property
    def weight(self) -> Tensor:
        return self.own.weight

    def __call__(self, x: Tensor) -> Tensor:
        return self.parts(x)[0]

    def parts(self, x: Tensor) -> Tensor:
        return _add_up(self.own.parts(x), x.dtype, self.ranks)

    def after_norm(
        self, update: Tensor, residual: Tensor, norm: Norm, *, gated: bool = False
    ) -> tuple[Tensor, Tensor]:
        raise TypeError("a norm needs all of a token's inputs, and this rank has only a share")


class SummedFeedForward(NamedTuple):
    """An MLP or a mixture, of which this rank has a share of the width."""

    own: FeedForward
    ranks: Collectives

    def __call__(
        self, update: Tensor, residual: Tensor, norm: Norm, slots: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        parts, total = self.own(update, residual, norm, slots)
        return _add_up(parts, residual.dtype, self.ranks), total


def join_outputs(own: Tensor, width: int, ranks: Collectives) -> Tensor:
    """From each rank's [..., share] to a contiguous [..., width], without the padding."""
    shares = ranks.gather(own.contiguous())
    return shares.movedim(0, -2).flatten(-2)[..., :width].contiguous()


def _add_up(parts: Tensor, dtype: torch.dtype, ranks: Collectives) -> Tensor:
    """One part of `dtype` travels, whatever the number and dtype that this card's tiles give."""
    own = parts if len(parts) == 1 else parts.sum(0, keepdim=True)
    return ranks.sum(own.to(dtype).contiguous())
