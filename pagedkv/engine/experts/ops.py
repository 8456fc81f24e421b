"""The feed-forward blocks that the decoder calls."""

from typing import NamedTuple

from torch import Tensor

from pagedkv.engine.experts import reference
from pagedkv.engine.experts.values import Experts, Routing
from pagedkv.engine.layers import FeedForward, Norm, Projection, add_rms_norm
from pagedkv.engine.layers.ops import by_device

implementation = by_device("pagedkv.engine.experts.fused", reference)


class Mixture(NamedTuple):
    """A `FeedForward` in which a router chooses some experts for each token."""

    router: Projection
    routing: Routing
    experts: Experts

    def __call__(
        self, update: Tensor, residual: Tensor, norm: Norm, slots: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        code = implementation(residual.device)
        if len(residual) == 1 and not self.experts.is_invariant:
            # The products normalise for themselves, which saves a kernel.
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


def run_experts(
    x: Tensor, chosen: Tensor, weights: Tensor, experts: Experts, slots: Tensor | None = None
) -> Tensor:
    """The weighted sum of each token's experts, for any router's choices [tokens, choices].

    A token whose entry in `slots` is negative is padding, and gets zeros.
    """
    code = implementation(x.device)
    parts = code.expert_parts(x, code.adopt(chosen, weights, experts.num_experts, slots), experts)
    return parts[0] if len(parts) == 1 else parts.sum(0)
