"""The longest sequence that a model can run.

Dynamic RoPE and LongRoPE choose their frequencies by the batch's longest position. A cached key
would then depend on its neighbours, and on how long its sequence grows later. So the limit is the
length up to which the frequencies stay as they start.
"""

from typing import Any

from torch import nn

from pagedkv.errors import CheckpointError

_LENGTH_KEYS = ("max_position_embeddings", "max_target_positions", "max_seq_len")
_ORIGINAL = "original_max_position_embeddings"


def longest_sequence(config: Any) -> int:
    lengths = (getattr(config, key, None) for key in _LENGTH_KEYS)
    length = next((each for each in lengths if isinstance(each, int) and each > 0), None)
    if length is None:
        raise CheckpointError(f"its config sets no {_LENGTH_KEYS[0]}")
    blocks = rope_blocks(getattr(config, "rope_parameters", None))
    return min(_limit(block, length) for block in blocks)


def rope_blocks(parameters: dict[str, Any] | None) -> list[dict[str, Any]]:
    """One for each layer type, or one for all."""
    parameters = parameters or {}
    return [each for each in parameters.values() if isinstance(each, dict)] or [parameters]


def fix_frequencies(model: nn.Module) -> None:
    """Within the limit they never change, so no step needs to look at its longest position."""
    for module in model.modules():
        kinds = getattr(module, "rope_type", None)
        if isinstance(kinds, dict):
            fixed: Any = {key: _fix(module, kind, f"{key}_") for key, kind in kinds.items()}
            module.rope_type = fixed
        elif isinstance(kinds, str):
            vars(module)["rope_type"] = _fix(module, kinds, "")


def _limit(parameters: dict[str, Any], length: int) -> int:
    kind = parameters.get("rope_type")
    # PhiMoE changes its scale at that length, with any type of scaling.
    if kind == "longrope" or (kind != "default" and "long_mscale" in parameters):
        return min(length, parameters[_ORIGINAL])
    if kind == "yarn" and parameters.get("factor"):
        return max(length, int(parameters.get(_ORIGINAL, length) * parameters["factor"]))
    return length


def _fix(module: nn.Module, kind: str, prefix: str) -> str:
    if kind != "longrope" and "dynamic" not in kind:
        return kind
    # The owner's last sequence may have been a long one.
    setattr(module, f"{prefix}inv_freq", getattr(module, f"{prefix}original_inv_freq").clone())
    return "default"
