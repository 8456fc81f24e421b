"""What the loader needs to know about a transformers model that a user has built."""

import os
from typing import Any, NamedTuple

from huggingface_hub import try_to_load_from_cache

from pagedkv.engine.model.checkpoint import CONFIG, Checkpoint
from pagedkv.engine.model.config import refuse_quantised
from pagedkv.engine.model.settings import Settings
from pagedkv.errors import CheckpointError, InvalidArgumentError


class Owned(NamedTuple):
    config: Settings
    generation_config: Settings
    origin: Checkpoint | None  # where it was loaded from, if that is still on this machine


def inspect_object(model: Any) -> Owned:
    name = type(model).__name__
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise CheckpointError(f"{name} is not supported: it is not a causal language model")
    devices = sorted({str(parameter.device) for parameter in model.parameters()})
    if len(devices) > 1 or devices == ["meta"]:
        raise InvalidArgumentError(
            f"the model must be whole on one CPU or GPU, but {name} is on {', '.join(devices)}"
        )
    config = Settings(model.config.to_dict(), f"the config of {name}")
    refuse_quantised(config)
    generation = model.generation_config.to_diff_dict()
    return Owned(
        config,
        Settings(generation, f"the generation_config of {name}"),
        _origin(model.name_or_path),
    )


def _origin(name: str) -> Checkpoint | None:
    if os.path.isdir(name):
        return Checkpoint(name, revision=None)
    try:
        is_cached = isinstance(try_to_load_from_cache(name, CONFIG), str)
    except ValueError:  # it is no hub name
        return None
    return Checkpoint(name, revision=None) if is_cached else None
