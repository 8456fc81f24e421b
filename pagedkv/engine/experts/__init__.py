"""Mixtures of experts: Triton kernels on a GPU, and a plain-torch reference elsewhere."""

from pagedkv.engine.experts.ops import Mixture, WithSharedExpert, expert_parts
from pagedkv.engine.experts.values import Choices, Experts, Routing

__all__ = ["Choices", "Experts", "Mixture", "Routing", "WithSharedExpert", "expert_parts"]
