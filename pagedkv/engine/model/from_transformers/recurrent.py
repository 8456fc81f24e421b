"""Forward passes for transformers' recurrent layers that keep their states in the engine's pool.

Each uses the module's own projections and norm, and takes hidden states [1, tokens, hidden].
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from pagedkv.engine.model.from_transformers import passes
from pagedkv.engine.model.from_transformers.fused import Projections
from pagedkv.engine.model.specs import StateSpec
from pagedkv.engine.recurrent import Gating, causal_conv, gated_delta_rule


def pool_states(model: nn.Module) -> None:
    """A recurrent layer that is not known here is left for the start-up check to refuse."""
    for module in model.modules():
        if known := _FORWARDS.get(type(module).__name__):
            forward, names = known
            inputs = Projections([getattr(module, name) for name in names.split()])
            module.forward = functools.partial(_call, forward, module, inputs)


def _call(
    forward: Callable[..., Tensor],
    module: nn.Module,
    inputs: Projections,
    hidden_states: Tensor,
    *_cache_and_padding_mask: Any,
    **_handed_to_all_layers: Any,
) -> Tensor:
    return forward(module, *inputs(hidden_states))


def _qwen3_5(module: Any, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor) -> Tensor:
    return module.out_proj(_gate(module.norm, _delta_net(module, qkv, a, b), z))


def _qwen3_next(module: Any, qkvz: Tensor, ba: Tensor) -> Tensor:
    ordered = module.fix_query_key_value_ordering(qkvz[None], ba[None])
    *qkv, z, b, a = (x[0].flatten(1) for x in ordered)
    return _qwen3_5(module, torch.cat(qkv, dim=1), z, b, a)


def _olmo_hybrid(module: Any, *projected: Tensor) -> Tensor:
    *qkv, gate, b, a = projected
    out = _delta_net(module, torch.cat(qkv, dim=1), a, b, 2.0 if module.allow_neg_eigval else 1.0)
    return module.o_proj(_gate(module.o_norm, out, gate))


def _lfm2(module: Any, projected: Tensor) -> Tensor:
    in_gate, out_gate, x = projected.chunk(3, dim=1)
    [state], *layout = passes.current.get().state(StateSpec((_conv_shape(module.conv),), x.dtype))
    return module.out_proj((out_gate * _convolve(module.conv, in_gate * x, state, layout))[None])


def _delta_net(module: Any, qkv: Tensor, a: Tensor, b: Tensor, max_beta: float = 1.0) -> Tensor:
    shapes = _conv_shape(module.conv1d), (module.num_v_heads, module.head_k_dim, module.head_v_dim)
    this = passes.current.get()
    (conv_state, state), *layout = this.state(StateSpec(shapes, (qkv.dtype, torch.float32)))
    is_silu = module.activation in ("silu", "swish")
    qkv = _convolve(module.conv1d, qkv, conv_state, layout, silu=is_silu)
    if not is_silu:
        qkv = ACT2FN[module.activation](qkv)
    q, k, v = qkv.split([module.key_dim, module.key_dim, module.value_dim], dim=1)
    q, k = (x.unflatten(1, (-1, module.head_k_dim)) for x in (q, k))
    v = v.unflatten(1, (-1, module.head_v_dim))
    gating = Gating(module.A_log, module.dt_bias, max_beta)
    return gated_delta_rule(q, k, v, a, b, state, *layout, gating=gating, is_decode=this.is_decode)


def _gate(norm: nn.Module, out: Tensor, gate: Tensor) -> Tensor:
    return norm(out, gate.reshape(out.shape)).reshape(1, len(out), -1)


def _conv_shape(conv: nn.Conv1d) -> tuple[int, int]:
    return conv.kernel_size[0] - 1, conv.in_channels


def _convolve(
    conv: nn.Conv1d, x: Tensor, state: Tensor, layout: list[Tensor], *, silu: bool = False
) -> Tensor:
    weight, is_decode = conv.weight[:, 0], passes.current.get().is_decode
    return causal_conv(x, weight, conv.bias, state, *layout, silu=silu, is_decode=is_decode)


# Each forward pass, and the linear layers whose outputs it takes.
_QWEN3_5 = _qwen3_5, "in_proj_qkv in_proj_z in_proj_b in_proj_a"
_LFM2 = _lfm2, "in_proj"
_FORWARDS: dict[str, tuple[Callable[..., Tensor], str]] = {
    "LaraMiniGatedDeltaNet": _QWEN3_5,
    "Lfm2MoeShortConv": _LFM2,
    "Lfm2ShortConv": _LFM2,
    "Lfm3ShortConv": _LFM2,
    "OlmoHybridGatedDeltaNet": (_olmo_hybrid, "q_proj k_proj v_proj g_proj b_proj a_proj"),
    "Qwen3NextGatedDeltaNet": (_qwen3_next, "in_proj_qkvz in_proj_ba"),
    "Qwen3_5GatedDeltaNet": _QWEN3_5,
    "Qwen3_5MoeGatedDeltaNet": _QWEN3_5,
}
