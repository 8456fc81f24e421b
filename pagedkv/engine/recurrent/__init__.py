"""Layers that carry a state from token to token, over the states that `attend.state` gives."""

from pagedkv.engine.recurrent.ops import causal_conv, gated_delta_rule

__all__ = ["causal_conv", "gated_delta_rule"]
