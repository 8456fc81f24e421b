"""Forward passes for transformers' recurrent layers that keep their states in the engine's pool.

Each uses the module's own projections and norm, and takes hidden states [1, tokens, hidden].
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import ACT2FN

from pagedkv.engine.model.from_transformers import passes
from pagedkv.engine.model.specs import StateSpec
from pagedkv.engine.recurrent import causal_conv, gated_delta_rule


def pool_states(model: nn.Module) -> None:
    """A recurrent layer that is not known here is left for the start-up check to refuse."""
    for module in model.modules():
        if forward := _FORWARDS.get(type(module).__name__):
            module.forward = functools.partial(_call, forward, module)


def _call(
    forward: Callable[[Any, Tensor], Tensor],
    module: nn.Module,
    hidden_states: Tensor,
    *_cache_and_padding_mask: Any,
    **_handed_to_all_layers: Any,
) -> Tensor:
    return forward(module, hidden_states)[None]


def _qwen3_5(module: Any, hidden: Tensor) -> Tensor:
    x = hidden[0]
    beta = module.in_proj_b(x).sigmoid()
    out = _delta_net(module, module.in_proj_qkv(x), module.in_proj_a(x), beta)
    return module.out_proj(_gate(module.norm, out, module.in_proj_z(x)))


def _qwen3_next(module: Any, hidden: Tensor) -> Tensor:
    projected = module.in_proj_qkvz(hidden), module.in_proj_ba(hidden)
    *qkv, z, b, a = (x[0].flatten(1) for x in module.fix_query_key_value_ordering(*projected))
    out = _delta_net(module, torch.cat(qkv, dim=1), a, b.sigmoid())
    return module.out_proj(_gate(module.norm, out, z))


def _olmo_hybrid(module: Any, hidden: Tensor) -> Tensor:
    x = hidden[0]
    qkv = torch.cat([module.q_proj(x), module.k_proj(x), module.v_proj(x)], dim=1)
    beta = module.b_proj(x).sigmoid() * (2 if module.allow_neg_eigval else 1)
    out = _delta_net(module, qkv, module.a_proj(x), beta)
    return module.o_proj(_gate(module.o_norm, out, module.g_proj(x)))


def _lfm2(module: Any, hidden: Tensor) -> Tensor:
    in_gate, out_gate, x = module.in_proj(hidden[0]).chunk(3, dim=1)
    [state], *layout = passes.current.get().state(StateSpec((_conv_shape(module.conv),), x.dtype))
    return module.out_proj(out_gate * _convolve(module.conv, in_gate * x, state, layout))


def _delta_net(module: Any, qkv: Tensor, a: Tensor, beta: Tensor) -> Tensor:
    shapes = _conv_shape(module.conv1d), (module.num_v_heads, module.head_k_dim, module.head_v_dim)
    spec = StateSpec(shapes, (qkv.dtype, torch.float32))
    (conv_state, state), *layout = passes.current.get().state(spec)
    qkv = ACT2FN[module.activation](_convolve(module.conv1d, qkv, conv_state, layout))
    q, k, v = qkv.split([module.key_dim, module.key_dim, module.value_dim], dim=1)
    q, k = (x.unflatten(1, (-1, module.head_k_dim)) for x in (q, k))
    v = v.unflatten(1, (-1, module.head_v_dim))
    log_decay = -module.A_log.float().exp() * functional.softplus(a.float() + module.dt_bias)
    return gated_delta_rule(q, k, v, log_decay, beta, state, *layout)


def _gate(norm: nn.Module, out: Tensor, gate: Tensor) -> Tensor:
    heads = out.flatten(0, 1)
    return norm(heads, gate.reshape(heads.shape)).view(len(out), -1)


def _conv_shape(conv: nn.Conv1d) -> tuple[int, int]:
    return conv.kernel_size[0] - 1, conv.in_channels


def _convolve(conv: nn.Conv1d, x: Tensor, state: Tensor, layout: list[Tensor]) -> Tensor:
    return causal_conv(x, conv.weight[:, 0], conv.bias, state, *layout)


_FORWARDS = {
    "LaraMiniGatedDeltaNet": _qwen3_5,
    "Lfm2MoeShortConv": _lfm2,
    "Lfm2ShortConv": _lfm2,
    "Lfm3ShortConv": _lfm2,
    "OlmoHybridGatedDeltaNet": _olmo_hybrid,
    "Qwen3NextGatedDeltaNet": _qwen3_next,
    "Qwen3_5GatedDeltaNet": _qwen3_5,
    "Qwen3_5MoeGatedDeltaNet": _qwen3_5,
}
