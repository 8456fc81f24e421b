"""Match new weights to a model's, and refuse any that do not fit before one is changed."""

import difflib
import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from pagedkv.engine.checks import kind_of
from pagedkv.engine.model.decoder import Decoder
from pagedkv.engine.model.kv_scales import is_attention_scale
from pagedkv.engine.model.storage import FLOATS, check_new_shape
from pagedkv.engine.model.weights import unstack_experts
from pagedkv.engine.model_tensors import module_weights, named_weights, storage_of
from pagedkv.errors import InvalidArgumentError


def check_update(model: Any, named_tensors: Any) -> list[Callable[[], object]]:
    """What writes each new value."""
    if (weights := named_weights(model)) is None:
        raise InvalidArgumentError(
            f"load_weights needs names, and a {type(model).__name__} is no torch.nn.Module. Change "
            "its tensors in place, and call reset_prefix_cache"
        )
    pairs, module = _checked_pairs(named_tensors), getattr(model, "module", None)
    if hasattr(module, "base_model_prefix") and any(name not in weights for name, _ in pairs):
        weights = _checkpoint_views(module) | weights
    if not isinstance(named_tensors, Collection):
        _check_not_reused(pairs, weights)
    if isinstance(model, Decoder):
        pairs = [each for pair in pairs for each in unstack_experts(*pair)]
    given: dict[str, Tensor] = {}
    for name, value in pairs:
        _check_same(name, given.setdefault(name, value), name, value)

    storage = storage_of(model)
    writes: list[Callable[[], object]] = [*storage.take_quantised(given)] if storage else []
    places: dict[object, str] = {}
    for name, value in given.items():
        if (weight := weights.get(name)) is None:
            if name.endswith("rotary_emb.inv_freq"):  # older checkpoints have it
                continue
            raise _unknown(name, weights)
        check_new_shape(name, value, weight.shape)
        if value.dtype != weight.dtype and not (value.dtype in FLOATS and weight.dtype in FLOATS):
            raise InvalidArgumentError(
                f"{name} is {value.dtype}, but the model's is {weight.dtype}"
            )
        first = places.setdefault((weight.data_ptr(), weight.shape, weight.stride()), name)
        _check_same(first, given[first], name, value)
        if first == name:
            writes.append(functools.partial(weight.copy_, value))
    if not writes:
        raise InvalidArgumentError("named_tensors is empty")
    return writes


def _checkpoint_views(module: Any) -> dict[str, Tensor]:
    from pagedkv.engine.model.from_transformers.checkpoint_names import checkpoint_views

    found = checkpoint_views(module, module_weights(module))
    views = {name: view.tensor for name, view in found.items()}
    # A checkpoint may be of the body alone, without the prefix that the whole model gives it.
    prefix = f"{module.base_model_prefix}."
    return {name.removeprefix(prefix): each for name, each in views.items()} | views


def _checked_pairs(named_tensors: Any) -> list[tuple[str, Tensor]]:
    pairs = named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors
    if not isinstance(pairs, Iterable) or isinstance(pairs, str | bytes | Tensor):
        raise InvalidArgumentError(
            f"named_tensors must be (name, tensor) pairs or a dict, not {kind_of(pairs)}"
        )
    return list(map(_checked_pair, pairs))


def _checked_pair(pair: Any) -> tuple[str, Tensor]:
    is_pair = isinstance(pair, tuple | list) and len(pair) == 2
    if not (is_pair and isinstance(pair[0], str) and isinstance(pair[1], Tensor)):
        raise InvalidArgumentError(
            f"each of named_tensors must be a (name, tensor) pair, not {kind_of(pair)}"
        )
    name, value = pair[0], pair[1].detach()
    if value.is_meta or value.layout != torch.strided or type(value) is not Tensor:
        raise InvalidArgumentError(
            f"{name} must be a plain, dense tensor with its data: gather a sharded one first"
        )
    return name, value


def _check_not_reused(pairs: list[tuple[str, Tensor]], weights: Mapping[str, Tensor]) -> None:
    """A generator that receives each weight into one buffer has by now overwritten the earlier."""
    firsts: dict[object, tuple[str, object]] = {}
    for name, value in pairs:
        target = weights[name].data_ptr() if name in weights else name  # tied ones share theirs
        first, its_target = firsts.setdefault((value.device, value.data_ptr()), (name, target))
        if its_target != target and value.numel():
            raise InvalidArgumentError(
                f"{first} and {name} come from an iterator in the same memory, but no weight is "
                "written until all are read. Clone each tensor, or if they are meant to be equal, "
                "pass a list"
            )


def _check_same(first: str, earlier: Tensor, name: str, value: Tensor) -> None:
    if earlier is not value and not torch.equal(earlier, value.to(earlier)):
        raise InvalidArgumentError(
            f"{first} and {name} are one weight in this model, but their new values differ"
        )


def _unknown(name: str, weights: Iterable[str]) -> InvalidArgumentError:
    if is_attention_scale(name):
        return InvalidArgumentError(
            f"{name} is a scale of an fp8 cache, and those are fixed when the engine starts. Leave "
            "it out, or start another engine"
        )
    close = difflib.get_close_matches(name, weights, n=1)
    hint = f" (did you mean {close[0]!r}?)" if close else ""
    return InvalidArgumentError(f"the model has no weight {name!r}{hint}")
