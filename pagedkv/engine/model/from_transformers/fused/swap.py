"""Choose the modules of a model's copy that run our layers."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from pagedkv.engine.layers import Projection
from pagedkv.engine.model.from_transformers.fused import pending
from pagedkv.engine.model.from_transformers.fused.attention import prove_attention
from pagedkv.engine.model.from_transformers.fused.experts import prove_experts
from pagedkv.engine.model.from_transformers.fused.mlp import prove_mlp
from pagedkv.engine.model.from_transformers.fused.norms import adding_one, prove_norm
from pagedkv.engine.model.from_transformers.fused.probe import (
    Call,
    UnknownFormError,
    as_linear,
    has_hooks,
)

# Their results are usually added to the residual stream. A wrong guess costs only time.
_LAST_IN_A_BLOCK = ("down_proj", "o_proj", "out_proj", "output_linear", "w2")


def swap_layers(
    model: nn.Module, body: nn.Module, calls: dict[nn.Module, list[Call]]
) -> Callable[[], dict[Any, Tensor]]:
    """`calls` are those of one forward pass. The result gives each pass its `derived` tensors."""
    called = {module: calls[module] for module in body.modules() if module in calls}
    norms = _proven(prove_norm, called)
    blocks = {
        module: its_calls
        for module, its_calls in called.items()
        if any(map(as_linear, module.children()))
    }
    forwards = norms | _proven(prove_mlp, blocks) | _proven(prove_experts, called)
    forwards |= _proven(functools.partial(prove_attention, norms=norms), blocks)

    may_defer = all(map(_takes_pending, body.modules()))
    for path, module in model.named_modules():
        if linear := as_linear(module):
            defer = may_defer and module in called and path.rpartition(".")[2] in _LAST_IN_A_BLOCK
            forwards[module] = functools.partial(_linear, projection=linear, defer=defer)
    for module, forward in forwards.items():
        # Not the bound method, whose cycle would keep the weights alive after a shutdown
        vars(module).update(forward=forward, unfused_forward=vars(module).get("forward"))
    return adding_one(norms.values())


def _linear(input: Tensor, *, projection: Projection, defer: bool) -> Tensor:
    """A model may pass `input` by the name that `nn.Linear` gives it."""
    return pending.linear(input, projection, defer=defer)


def _proven(prove: Callable[..., Any], calls: dict[nn.Module, list[Call]]) -> dict[nn.Module, Any]:
    forwards = {}
    for module, its_calls in calls.items():
        with contextlib.suppress(UnknownFormError):
            forwards[module] = prove(module, its_calls)
    return forwards


def _takes_pending(module: nn.Module) -> bool:
    """Other code might hand a tensor to a compiled extension, which would find no memory in it."""
    forward = vars(module).get("forward", type(module).forward)
    home = getattr(getattr(forward, "func", forward), "__module__", "")
    return home.startswith(("pagedkv.", "torch.nn.", "transformers.")) and not has_hooks(module)
