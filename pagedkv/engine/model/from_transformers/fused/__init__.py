"""Our fused layers in place of a model's own, wherever the two are shown to be equal.

`probe` proves what a module computes, and `norms`, `mlp`, `attention` and `experts` each replace
one kind. The code between those modules stays the model's: `pending` fuses across it.
"""

from pagedkv.engine.model.from_transformers.fused.experts import look_like_experts
from pagedkv.engine.model.from_transformers.fused.probe import recording_calls
from pagedkv.engine.model.from_transformers.fused.projections import Projections, lay_out
from pagedkv.engine.model.from_transformers.fused.swap import swap_layers

__all__ = ["Projections", "lay_out", "look_like_experts", "recording_calls", "swap_layers"]
