"""Give a transformers model its own layers back, since a `Guard` cannot see into our kernels."""

import functools
from collections.abc import Callable
from typing import Any

from pagedkv.engine.experts import Experts
from pagedkv.engine.model.from_transformers.fused.experts import FusedExperts


def unfuse(model: Any) -> None:
    """It is the engine's own copy. Experts stay ours, and take their invariant kernels."""
    for module in model.module.modules():
        forward = vars(module).get("forward")
        if isinstance(forward, FusedExperts):
            module.forward = FusedExperts(functools.partial(_invariant, forward.experts))
        elif "unfused_forward" in vars(module):
            del module.forward  # which leaves that of its class
            if (own := vars(module).pop("unfused_forward")) is not None:
                module.forward = own


def _invariant(experts: Callable[[], Experts]) -> Experts:
    return experts()._replace(is_invariant=True)
