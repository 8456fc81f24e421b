"""Layers that carry a state from token to token, over the states that `attend.state` gives."""

from pagedkv.engine.recurrent.ops import causal_conv, gated_delta_rule
from pagedkv.engine.recurrent.reference import Gating

__all__ = ["Gating", "causal_conv", "gated_delta_rule"]
