"""Mixtures of experts: Triton kernels on a GPU, and a plain-torch reference elsewhere."""

from pagedkv.engine.experts.ops import Mixture, WithSharedExpert, run_experts
from pagedkv.engine.experts.values import Choices, ClampedGate, Experts, Routing

__all__ = [
    "Choices",
    "ClampedGate",
    "Experts",
    "Mixture",
    "Routing",
    "WithSharedExpert",
    "run_experts",
]
