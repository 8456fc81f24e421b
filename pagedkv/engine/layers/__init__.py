"""The decoder's layers: fused Triton kernels on a GPU, and a plain-torch reference elsewhere."""

from pagedkv.engine.layers.mlp import GatedMLP
from pagedkv.engine.layers.ops import (
    Linear,
    add_rms_norm,
    linear,
    linear_parts,
    norm_linear,
    rope_and_write_kv,
)
from pagedkv.engine.layers.protocols import FeedForward, Projection
from pagedkv.engine.layers.values import Matrix, Norm, Rope

__all__ = [
    "FeedForward",
    "GatedMLP",
    "Linear",
    "Matrix",
    "Norm",
    "Projection",
    "Rope",
    "add_rms_norm",
    "linear",
    "linear_parts",
    "norm_linear",
    "rope_and_write_kv",
]
