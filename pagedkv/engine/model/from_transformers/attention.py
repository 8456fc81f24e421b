"""The attention function that transformers calls, and what it makes of each argument."""

from typing import Any

import torch
from torch import Tensor, nn

from pagedkv.engine.model.from_transformers import latent, passes
from pagedkv.errors import CheckpointError

_OPTIONS = {"scaling": "scale", "softcap": "soft_cap", "s_aux": "sinks", "sinks": "sinks"}
# A model hands these down to all its layers. They say nothing about the scores.
_BYSTANDERS = (
    "cache_position",
    "logits_to_keep",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "position_ids",
    "return_dict",
    "use_cache",
)


def paged_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    *,
    dropout: float = 0.0,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    **arguments: Any,
) -> tuple[Tensor, None]:
    """From [1, heads, tokens, dim] to [1, tokens, heads, dim]."""
    name, this = type(module).__name__, passes.current.get()
    if dropout:
        raise _unsupported(name, "dropout")
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        raise CheckpointError(f"{name} is not causal")
    options = {}
    for argument, given in arguments.items():
        if given is not None and argument not in _BYSTANDERS:
            if argument not in _OPTIONS:
                raise _unsupported(name, argument)
            options[_OPTIONS[argument]] = given
    if getattr(module, "scales_queries_by_position", False):
        query = _scale_by_position(module, query, this.positions)
    call = passes.AttentionCall(module, query, key, value, attention_mask, sliding_window, options)
    out = latent.attend(this, call) if latent.is_kept_by(module) else this.attention(call)
    return out[None], None


def take_over_query_scaling(model: nn.Module) -> None:
    """Llama 4 scales a query by its place in the batch, which here is not its position."""
    for module in model.modules():
        if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
            vars(module).update(attn_temperature_tuning=False, scales_queries_by_position=True)


def _scale_by_position(module: Any, query: Tensor, positions: Tensor) -> Tensor:
    scales = 1 + module.attn_scale * torch.log1p((positions + 1) // module.floor_scale)
    return (query * scales[:, None]).to(query.dtype)


def _unsupported(name: str, argument: str) -> CheckpointError:
    return CheckpointError(f"{name} passes the attention argument {argument!r}, which we lack")
