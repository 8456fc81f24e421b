"""Copies of a model that share its weights, so that its owner can go on using it as it is."""

import copy
import itertools
import types
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedConfig

Module = TypeVar("Module", bound=nn.Module)


def copy_for_inference(model: Module, attention: str) -> Module:
    """New modules and configs over the same tensors, in `eval()` mode."""
    tensors = itertools.chain(model.named_parameters(), model.named_buffers())
    # Some kinds of RoPE rewrite their frequencies in each call.
    shared = {id(tensor): tensor for name, tensor in tensors if not name.endswith("inv_freq")}
    twin = copy.deepcopy(model, shared).eval()
    for module, copied in zip(model.modules(), twin.modules(), strict=True):
        if _has_compiled_forward(module):  # which would run the original's layers
            del copied.forward
    for config in _configs(twin):
        config.output_attentions = config.output_hidden_states = False
        config.return_dict = True
        if getattr(config, "output_router_logits", False):
            config.output_router_logits = False
    select_attention(twin, attention)
    return twin


def select_attention(model: nn.Module, name: str) -> None:
    for config in _configs(model):
        config._attn_implementation = name


def shallow_copy(model: Module) -> Module:
    twin = object.__new__(type(model))
    vars(twin).update(vars(model), _modules=dict(model._modules), _compiled_call_impl=None)
    vars(twin).pop("forward", None)  # it would be bound to the original
    return twin


def with_forward(model: Module, path: str, forward: Any) -> Module:
    """A shallow copy of `model`, in which the submodule at `path` runs `forward`."""
    twin = shallow_copy(model)
    if path:
        name, _, rest = path.partition(".")
        twin._modules[name] = with_forward(model.get_submodule(name), rest, forward)
    else:
        vars(twin).update(forward=forward, _forward_hooks={}, _forward_pre_hooks={})
    return twin


def _has_compiled_forward(module: nn.Module) -> bool:
    plain = getattr(vars(module).get("forward"), "_torchdynamo_orig_callable", None)
    return plain == types.MethodType(type(module).forward, module)


def _configs(model: nn.Module) -> list[Any]:
    found = (getattr(module, "config", None) for module in model.modules())
    return list({id(each): each for each in found if isinstance(each, PreTrainedConfig)}.values())
