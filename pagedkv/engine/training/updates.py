"""Match new weights to a model's, and refuse any that do not fit before one is changed."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from pagedkv.engine.checks import kind_of
from pagedkv.engine.model_tensors import named_weights
from pagedkv.errors import InvalidArgumentError

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def check_update(model: Any, named_tensors: Any) -> list[tuple[Tensor, Tensor]]:
    """Each weight that is named, with its new value."""
    if (weights := named_weights(model)) is None:
        raise InvalidArgumentError(
            f"load_weights needs names, and a {type(model).__name__} is no torch.nn.Module. Change "
            "its tensors in place, and call reset_prefix_cache"
        )
    pairs = named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors
    if not isinstance(pairs, Iterable) or isinstance(pairs, str | bytes | Tensor):
        raise InvalidArgumentError(
            f"named_tensors must be (name, tensor) pairs or a dict, not {kind_of(pairs)}"
        )
    given, module = list(map(_checked_pair, pairs)), getattr(model, "module", None)
    if hasattr(module, "base_model_prefix") and any(name not in weights for name, _ in given):
        from pagedkv.engine.training.checkpoint_names import checkpoint_views

        weights = checkpoint_views(module, weights) | weights
    update: dict[object, tuple[str, Tensor, Tensor]] = {}
    for name, value in given:
        if (weight := weights.get(name)) is None:
            if name.endswith("rotary_emb.inv_freq"):  # older checkpoints have it
                continue
            close = difflib.get_close_matches(name, weights, n=1)
            hint = f" (did you mean {close[0]!r}?)" if close else ""
            raise InvalidArgumentError(f"the model has no weight {name!r}{hint}")
        _check_fit(name, weight, value)
        place = weight.data_ptr(), weight.shape, weight.stride()
        first, _, earlier = update.setdefault(place, (name, weight, value))
        if earlier is not value and not torch.equal(earlier, value.to(earlier)):
            raise InvalidArgumentError(
                f"{first} and {name} are one weight in this model, but their new values differ"
            )
    if not update:
        raise InvalidArgumentError("named_tensors is empty")
    return [(weight, value) for _, weight, value in update.values()]


def _checked_pair(pair: Any) -> tuple[str, Tensor]:
    is_pair = isinstance(pair, tuple | list) and len(pair) == 2
    if not (is_pair and isinstance(pair[0], str) and isinstance(pair[1], Tensor)):
        raise InvalidArgumentError(
            f"each of named_tensors must be a (name, tensor) pair, not {kind_of(pair)}"
        )
    return pair[0], pair[1].detach()


def _check_fit(name: str, weight: Tensor, value: Tensor) -> None:
    if value.is_meta or value.layout != torch.strided or type(value) is not Tensor:
        raise InvalidArgumentError(
            f"{name} must be a plain, dense tensor with its data: gather a sharded one first"
        )
    if value.shape != weight.shape:
        raise InvalidArgumentError(
            f"{name} has shape {list(value.shape)}, but the model's has {list(weight.shape)}"
        )
    if value.dtype != weight.dtype and not (value.dtype in FLOATS and weight.dtype in FLOATS):
        raise InvalidArgumentError(f"{name} is {value.dtype}, but the model's is {weight.dtype}")
