"""The feed-forward blocks that the decoder calls."""

import functools
import importlib
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from pagedkv.engine.experts import reference
from pagedkv.engine.experts.values import Choices, Experts, Routing
from pagedkv.engine.layers import FeedForward, Norm, Projection, add_rms_norm
from pagedkv.gpu import runtime


class Mixture(NamedTuple):
    """A `FeedForward` in which a router chooses some experts for each token."""

    router: Projection
    routing: Routing
    experts: Experts

    def __call__(
        self, update: Tensor, residual: Tensor, norm: Norm, slots: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        code = implementation(residual.device)
        if len(residual) == 1:  # the products normalise for themselves, which saves a kernel
            logits, total = self.router.after_norm(update, residual, norm)
            choices = code.choose(logits[None], self.routing, slots)
            return code.expert_parts(total, choices, self.experts, norm), total
        normed, total = add_rms_norm(update, residual, norm)
        choices = code.choose(self.router.parts(normed), self.routing, slots)
        return code.expert_parts(normed, choices, self.experts), total


class WithSharedExpert(NamedTuple):
    """A `FeedForward` that adds an MLP for all tokens, weighted by the sigmoid of `gate`."""

    routed: Mixture
    shared: FeedForward
    gate: Projection

    def __call__(
        self, update: Tensor, residual: Tensor, norm: Norm, slots: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        parts, total = self.routed(update, residual, norm, slots)
        shared, _ = self.shared(update, residual, norm, slots)
        logits, _ = self.gate.after_norm(update, residual, norm)
        parts[0].addcmul_(shared[0] if len(shared) == 1 else shared.sum(0), logits.sigmoid())
        return parts, total


def expert_parts(x: Tensor, choices: Choices, experts: Experts) -> Tensor:
    """The weighted outputs of each token's experts, as terms [parts, tokens, hidden] to add up.

    It serves any router. A padding token gets zeros.
    """
    return implementation(x.device).expert_parts(x, choices, experts)


@functools.cache
def implementation(device: torch.device) -> ModuleType:
    """`fused` on a GPU with Triton installed, else `reference`. Both have the same functions."""
    if runtime.has_triton(device):
        return importlib.import_module("pagedkv.engine.experts.fused")
    return reference
