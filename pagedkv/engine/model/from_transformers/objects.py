"""What the loader needs to know about a transformers model that a user has built."""

import os
from typing import Any, NamedTuple

import torch
from huggingface_hub import try_to_load_from_cache

from pagedkv.engine.model.check import check_model
from pagedkv.engine.model.checkpoint import CONFIG, Checkpoint, describe
from pagedkv.engine.model.config import refuse_quantised
from pagedkv.engine.model.from_transformers.model import own_forward
from pagedkv.engine.model.settings import Settings, warn
from pagedkv.errors import CheckpointError, InvalidArgumentError, PagedKVError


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


def warn_if_adapter_differs(
    adapter: Any, original: Any, device: torch.device, dtype: torch.dtype
) -> None:
    """A user's adapter may drop an attention argument. It may also mean to change the model."""
    name = type(original).__name__
    try:
        check_model(adapter, device, dtype, reference=own_forward(original))
    except Exception as error:  # the adapter may have rebuilt it so that it cannot run alone
        reason = error if isinstance(error, PagedKVError) else describe(error)
        warn(
            f"{type(adapter).__name__} does not match the {name} inside it ({reason}). Unless that "
            f"is meant, give the engine the {name} itself"
        )


def _origin(name: str) -> Checkpoint | None:
    if os.path.isdir(name):
        return Checkpoint(name, revision=None)
    try:
        is_cached = isinstance(try_to_load_from_cache(name, CONFIG), str)
    except ValueError:  # it is no hub name
        return None
    return Checkpoint(name, revision=None) if is_cached else None
