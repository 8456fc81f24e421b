"""The scales of an fp8 cache that a checkpoint has for each layer's K and V."""

import math

from pagedkv.engine.model.storage import FLOAT_FORMATS, Stored, not_float
from pagedkv.engine.model.stored import StoredTensor
from pagedkv.errors import CheckpointError

KVScales = tuple[float, float]

# Where tools keep the scale of K or V, within a layer's attention.
_PLACES = ("{0}_scale", "attn.{0}_scale", "{0}_proj.{0}_scale", "{0}_proj.output_scale", "kv_scale")
_NOT_NEEDED = ("q_scale", "attn.q_scale", "q_proj.output_scale", "prob_scale")  # we keep 16 bits
_ENDINGS = tuple(
    f".self_attn.{place.format(kind)}" for place in (*_PLACES, *_NOT_NEEDED) for kind in "kv"
)


def is_attention_scale(name: str) -> bool:
    return name.endswith(_ENDINGS)


def read_kv_scales(stored: Stored, attention: str) -> KVScales | None:
    """Of the attention module with this name."""
    names = {kind: [f"{attention}.{place.format(kind)}" for place in _PLACES] for kind in "kv"}
    k, v = (
        next((stored[name] for name in each if name in stored), None) for each in names.values()
    )
    if k is not None and v is not None:
        return _read(k), _read(v)
    if (lone := k or v) is not None:
        missing = names["k" if k is None else "v"][0]
        raise CheckpointError(f"{lone.path} has the scale {lone.name}, but {missing} is missing")
    return None


def _read(tensor: StoredTensor) -> float:
    """Of scales for each head, the largest serves all."""
    if tensor.format not in FLOAT_FORMATS:
        raise not_float(tensor)
    values = tensor.read().float()
    scale = values.max().item() if values.numel() else math.nan
    if not 0 < scale < math.inf:
        raise CheckpointError(f"{tensor.path}: {tensor.name} must be positive, but is {scale}")
    return scale
