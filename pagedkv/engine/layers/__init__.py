"""The decoder's layers: fused Triton kernels on a GPU, and a plain-torch reference elsewhere."""

from pagedkv.engine.layers.ops import (
    add_rms_norm,
    linear,
    linear_parts,
    norm_linear,
    rope_and_write_kv,
)
from pagedkv.engine.layers.values import Linear, Norm, Rope

__all__ = [
    "Linear",
    "Norm",
    "Rope",
    "add_rms_norm",
    "linear",
    "linear_parts",
    "norm_linear",
    "rope_and_write_kv",
]
