"""A transformers model's weights under its checkpoint's names, which it may rename or stack."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.core_model_loading import revert_weight_conversion


class View(NamedTuple):
    owner: str  # the name in the model of the weight that it is a part of
    tensor: Tensor


def checkpoint_views(module: Any, weights: dict[str, Tensor]) -> dict[str, View]:
    """It is saved on the meta device, to see which part of which weight each name gets.

    A name whose tensor is no plain view of a weight, such as a permuted one, is left out.
    """
    twins = {
        name: torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device="meta")
        for name, each in weights.items()
    }
    owners = {id(twin): name for name, twin in twins.items()}
    with _WithoutCopies():
        saved = revert_weight_conversion(module, dict(twins))
    views = {}
    for name, part in saved.items():
        if (owner := owners.get(id(part if part._base is None else part._base))) is not None:
            offset = weights[owner].storage_offset() + part.storage_offset()
            views[name] = View(owner, weights[owner].as_strided(part.shape, part.stride(), offset))
    return views


def on_meta(module: nn.Module) -> dict[str, Tensor]:
    """Contiguous weights without values, whose views show where each name's tensor lies."""
    parameters = module.named_parameters()
    return {name: torch.empty(each.shape, device="meta") for name, each in parameters}


def under_checkpoint_names(module: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Every value once: a weight that the views do not cover keeps the name that it has."""
    views = checkpoint_views(module, weights)
    named = {name: view for name, (_, view) in views.items()}
    covered = Counter[str]()
    for owner, view in views.values():
        covered[owner] += view.numel()
    return named | {name: each for name, each in weights.items() if covered[name] < each.numel()}


class _WithoutCopies(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return args[0] if func is Tensor.contiguous else func(*args, **kwargs or {})
