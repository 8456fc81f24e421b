"""A transformers model's weights under its checkpoint's names, which it may rename or stack."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.core_model_loading import revert_weight_conversion


def checkpoint_views(module: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """It is saved on the meta device, to see which part of which weight each name gets.

    A name whose tensor is no plain view of a weight, such as a permuted one, is left out.
    """
    twins = {
        name: torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device="meta")
        for name, each in weights.items()
    }
    originals = {id(twins[name]): each for name, each in weights.items()}
    with _WithoutCopies():
        saved = revert_weight_conversion(module, dict(twins))
    views = {}
    for name, part in saved.items():
        if (weight := originals.get(id(part if part._base is None else part._base))) is not None:
            offset = weight.storage_offset() + part.storage_offset()
            views[name] = weight.as_strided(part.shape, part.stride(), offset)
    # A checkpoint may be of the body alone, without the prefix that the whole model gives it.
    prefix = f"{module.base_model_prefix}."
    return {name.removeprefix(prefix): each for name, each in views.items()} | views


class _WithoutCopies(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return args[0] if func is Tensor.contiguous else func(*args, **kwargs or {})
