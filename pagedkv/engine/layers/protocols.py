"""Weights bring their own products, so the decoder does not know how they are stored."""

from typing import Protocol

from torch import Tensor

from pagedkv.engine.layers.values import Norm


class Projection(Protocol):
    """A linear layer. The functions in `ops` say what each method does."""

    @property
    def weight(self) -> Tensor:
        """[outputs, inputs], in whatever format."""
        ...

    def __call__(self, x: Tensor) -> Tensor: ...

    def parts(self, x: Tensor) -> Tensor: ...

    def after_norm(
        self, update: Tensor, residual: Tensor, norm: Norm, *, gated: bool = False
    ) -> tuple[Tensor, Tensor]: ...


class FeedForward(Protocol):
    """The half of a layer that follows attention."""

    def __call__(
        self, update: Tensor, residual: Tensor, norm: Norm, slots: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Add `update`'s parts to `residual`. Return the next update's parts, and that sum.

        A token whose entry in `slots` is negative is padding, and any finite update will do for it.
        """
        ...
