"""Launch the recurrent kernels. Their grids depend on shapes alone, and nothing syncs."""

import torch
import triton
from torch import Tensor

from pagedkv.engine.recurrent.kernels import conv_kernel, conv_state_kernel, delta_rule_kernel
from pagedkv.engine.recurrent.reference import NORM_EPS
from pagedkv.errors import InvalidArgumentError
from pagedkv.gpu import runtime

CONV_BLOCK = 512
STATE_COLUMNS = 32


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor,
    indices: Tensor,
    query_starts: Tensor,
) -> Tensor:
    x = x.contiguous()
    out = torch.empty_like(x)
    channels, width = weight.shape
    tokens = torch.arange(len(x), dtype=query_starts.dtype, device=x.device)
    entries = torch.searchsorted(query_starts[1:], tokens, right=True)
    slots, stride = (state, indices.contiguous(), query_starts.contiguous()), _slot_stride(state)
    num_blocks = triton.cdiv(channels, CONV_BLOCK)
    sizes = {"CHANNELS": channels, "WIDTH": width, "BLOCK": CONV_BLOCK}
    arguments = (x, weight.contiguous(), bias, out, *slots, entries, len(indices), stride)
    runtime.launch(conv_kernel, (len(x), num_blocks), x.device, *arguments, **sizes)
    grid = (len(indices), num_blocks)
    runtime.launch(conv_state_kernel, grid, x.device, x, *slots, stride, **sizes)
    return out


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor,
    indices: Tensor,
    query_starts: Tensor,
) -> Tensor:
    (_, key_heads, key_dim), (_, heads, value_dim) = k.shape, v.shape
    out = v.new_zeros(v.shape)
    runtime.launch(
        delta_rule_kernel,
        (len(indices), heads, triton.cdiv(value_dim, STATE_COLUMNS)),
        v.device,
        *(x.contiguous() for x in (q, k, v, log_decay, beta)),
        out,
        state,
        indices.contiguous(),
        query_starts.contiguous(),
        _slot_stride(state),
        key_dim**-0.5,
        NORM_EPS,
        KEY_HEADS=key_heads,
        HEADS=heads,
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        BLOCK_K=triton.next_power_of_2(key_dim),
        BLOCK_V=STATE_COLUMNS,
    )
    return out


def _slot_stride(state: Tensor) -> int:
    if not state[0].is_contiguous():
        raise InvalidArgumentError("each slot of state must be contiguous")
    return state.stride(0)
