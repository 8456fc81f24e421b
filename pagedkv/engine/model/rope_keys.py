"""Gather RoPE's keys, which config.json may hold in three places.

transformers 5 saves them in `rope_parameters`. Older checkpoints, and the edits that model cards
suggest, use `rope_scaling` and the top level. Where they disagree we choose as transformers does,
with a warning. But we keep a base that only `rope_parameters` gives, which transformers drops.
"""

import difflib
from collections.abc import Collection, Mapping
from typing import Any

from pagedkv.engine.model.settings import Settings, warn
from pagedkv.errors import CheckpointError

TYPE = "rope_type"
THETA = "rope_theta"
ORIGINAL = "original_max_position_embeddings"
PARTIAL = "partial_rotary_factor"
_TOP_LEVEL = ("rope_scaling", "rope_parameters", THETA)
_COMMON = (TYPE, "type", THETA, PARTIAL)


def gather_rope_keys(config: Settings, keys_of_type: Mapping[str, Collection[str]]) -> Settings:
    """One block, with a checked type and base. `keys_of_type` has what else each type reads."""
    warn_of_misspellings(config)
    scaling, parameters = _block(config, "rope_scaling"), _block(config, "rope_parameters")
    block = scaling if scaling.values else parameters
    places = [block, config, parameters]
    for place in places:
        if place.number(PARTIAL, 1) != 1:
            raise place.wrong(PARTIAL, "1")
    kind = block.get(TYPE, block.get("type", "default"))
    if not isinstance(kind, str) or kind not in keys_of_type:
        key = "type" if block.get(TYPE) is None else TYPE
        raise block.wrong(key, f"one of {', '.join(keys_of_type)}")
    chosen = block.values | {TYPE: kind, "type": kind, THETA: read_base(*places), PARTIAL: 1}
    if unread := [key for key in _given(block) if key not in (*_COMMON, *keys_of_type[kind])]:
        warn(f"{block.source}: the type {kind!r} does not read {', '.join(unread)}")
    if ORIGINAL in keys_of_type[kind] and config.get(ORIGINAL) is not None:
        chosen[ORIGINAL] = config.count(ORIGINAL)

    _warn_if_overruled(config, [THETA], chosen)
    _warn_if_overruled(block, block.values, chosen)
    if block is scaling:
        # Every saved config has the type "default", so an edit is expected to overrule that.
        stated = [key for key, value in parameters.values.items() if value != "default"]
        _warn_if_overruled(parameters, stated, chosen)
    return Settings(chosen, block.source)


def warn_of_misspellings(config: Settings) -> None:
    for key in _given(config):
        close = difflib.get_close_matches(key.lower(), _TOP_LEVEL, n=1, cutoff=0.9)
        if close and key not in close:
            warn(f"{config.source}: {key} is ignored; did you mean {close[0]}?")


def _block(config: Settings, name: str) -> Settings:
    block = config.section(name) if config.get(name) else Settings({}, f"{name} in {config.source}")
    if any(isinstance(value, dict) for value in block.values.values()):
        raise CheckpointError(f"{block.source}: RoPE that differs by layer is not supported")
    return block


def read_base(*places: Settings) -> float:
    """From the first place that gives one."""
    place = next((each for each in places if each.get(THETA) is not None), places[0])
    base = place.number(THETA, 10_000)
    if base <= 1:
        raise place.wrong(THETA, "above 1")
    return base


def _given(place: Settings) -> list[str]:
    return [key for key, value in place.values.items() if value is not None]


def _warn_if_overruled(place: Settings, keys: Collection[str], chosen: dict[str, Any]) -> None:
    overruled = [key for key in keys if place.get(key) not in (None, chosen.get(key))]
    if overruled:
        used = ", ".join(f"{key}={chosen[key]!r}" for key in overruled if key in chosen)
        warn(
            f"{place.source}: {', '.join(overruled)} will be ignored, since other RoPE keys "
            f"come first{f' and give {used}' if used else ''}"
        )
