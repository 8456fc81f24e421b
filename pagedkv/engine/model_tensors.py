"""Find a model's tensors and settings, whatever kind of model it is."""

import enum
import functools
import logging
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pagedkv.engine.model.decoder import Decoder
from pagedkv.engine.model.storage import Storage
from pagedkv.engine.model.weights import HEAD

_SCALARS = (int, float, str, bytes, enum.Enum, torch.dtype, np.generic)
_OPAQUE = (type, types.ModuleType, logging.Logger, torch.device)
# They say where a model came from or how it is used, and not what it computes.
_INCIDENTAL = frozenset(
    """tokenizer generation_config name_or_path _name_or_path _commit_hash transformers_version
    _is_hf_initialized _weight_conversions training use_cache device""".split()  # noqa: SIM905
)


def storage_of(model: Any) -> Storage | None:
    """What laid out the weights, or some of them, if the engine did."""
    if isinstance(model, Decoder):
        return model.weights.storage
    return model.storage if is_adapted(model) else None


def is_adapted(model: Any) -> bool:
    """Whether it is our wrapper of a transformers model, which is slow to import."""
    module = sys.modules.get("pagedkv.engine.model.from_transformers.model")
    return module is not None and isinstance(model, module.TransformersModel)


def named_weights(model: Any) -> dict[str, Tensor] | None:
    """Views of the weights, or `None` if they have no names. Our decoder's are a checkpoint's."""
    if isinstance(model, Decoder):
        return {HEAD: model.weights.embedding} | model.weights.storage.parts  # it may be tied
    module = model if isinstance(model, nn.Module) else getattr(model, "module", None)
    if not isinstance(module, nn.Module):
        return None
    storage = storage_of(model)
    return module_weights(module) | (storage.parts if storage else {})


def module_weights(module: nn.Module) -> dict[str, Tensor]:
    return {name: each for name, each in module.state_dict().items() if isinstance(each, Tensor)}


def leaves(root: Any) -> Iterator[tuple[str, Any]]:
    """Each tensor, array and plain value that can be reached from `root`, with the way to it."""
    seen: dict[int, Any] = {}  # it keeps them alive, so that no id comes twice
    stack = [("", root)]
    while stack:
        path, value = stack.pop()
        if isinstance(value, _SCALARS):
            yield path, value
        elif id(value) not in seen and not isinstance(value, _OPAQUE):
            seen[id(value)] = value
            if isinstance(value, Tensor | np.ndarray):
                yield path, value
            else:
                children = ((str(name), child) for name, child in _children(value).items())
                stack += sorted(
                    (
                        (f"{path}.{name}", child)
                        for name, child in children
                        if name not in _INCIDENTAL
                    ),
                    key=lambda item: item[0],
                )


def _children(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return {key: child for key, child in value.items() if isinstance(key, _SCALARS)}
    if isinstance(value, list | tuple):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if isinstance(value, set | frozenset):
        return {each: True for each in value if isinstance(each, _SCALARS)}
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, types.MethodType):
        return {"self": value.__self__}
    if isinstance(value, types.FunctionType):
        return dict(enumerate(value.__closure__ or ()))
    if isinstance(value, types.CellType):
        return {"contents": value.cell_contents} if value != types.CellType() else {}
    slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()))
    named = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
    return named | getattr(value, "__dict__", {})
