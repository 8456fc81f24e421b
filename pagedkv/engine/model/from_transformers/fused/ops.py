"""The layers that only other people's models need: a kernel on a GPU, and plain torch elsewhere.

Inputs may have any strides, and results are contiguous.
"""

from torch import Tensor

from pagedkv.engine.layers import Norm
from pagedkv.engine.layers.ops import by_device
from pagedkv.engine.model.from_transformers.fused import reference

ACTIVATIONS = tuple(reference.ACTIVATIONS)

implementation = by_device("pagedkv.engine.model.from_transformers.fused.launch", reference)


def rms_norm(x: Tensor, norm: Norm, gate: Tensor | None = None) -> Tensor:
    """Normalise the last axis, and multiply by SiLU(`gate`) if there is one."""
    return implementation(x.device).rms_norm(x, norm, gate)


def apply_gate(gate: Tensor, x: Tensor, activation: str) -> Tensor:
    """activation(`gate`) * `x`."""
    return implementation(x.device).apply_gate(gate, x, activation)


def rotate(x: Tensor, norm: Norm | None, cos: Tensor, sin: Tensor) -> Tensor:
    """As `Rope`, but only the first 2 * `cos.shape[1]` values of each head are rotated."""
    return implementation(x.device).rotate(x, norm, cos, sin)
