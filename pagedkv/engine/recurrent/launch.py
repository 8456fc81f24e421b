"""Launch the recurrent kernels. Their grids depend on shapes alone, and nothing syncs."""

from typing import Any

import torch
import triton
from torch import Tensor

from pagedkv.engine.recurrent.kernels import chunked
from pagedkv.engine.recurrent.kernels.conv import conv_kernel, conv_state_kernel
from pagedkv.engine.recurrent.kernels.delta import delta_rule_kernel
from pagedkv.engine.recurrent.reference import NORM_EPS, Gating
from pagedkv.errors import InvalidArgumentError
from pagedkv.gpu import runtime

CONV_BLOCK = 256
CONV_TOKENS = 8
STATE_COLUMNS = 32
MAX_SERIAL_TOKENS = 4  # under the start-up check's length, so that it runs both ways
NO_LIMIT = 2**31 - 1
SIDE_BY_SIDE = 8  # long entries that have programs of their own; more wait for their turn
MIN_DOT_SIZE = 16
MIN_ENTRIES = 256  # so that one compilation serves every usual batch


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor,
    indices: Tensor,
    query_starts: Tensor,
    silu: bool = False,
    is_decode: bool = False,
) -> Tensor:
    x, token_stride = _by_token(x)
    out = x.new_empty(x.shape)
    channels, width = weight.shape
    layout = indices.contiguous(), query_starts.contiguous()
    args = (x, weight.contiguous(), bias, out, state, *layout, token_stride, _slot_stride(state))
    num_blocks = triton.cdiv(channels, CONV_BLOCK)
    sizes = {"CHANNELS": channels, "WIDTH": width, "SILU": silu, "BLOCK": CONV_BLOCK}
    if not is_decode:
        grid = triton.cdiv(len(x), CONV_TOKENS), num_blocks
        more = {"BLOCK_TOKENS": CONV_TOKENS, "MAX_ENTRIES": _max_entries(indices)}
        _launch(conv_kernel, grid, x, *args, len(x), len(indices), **sizes, **more)
    grid = len(indices), num_blocks
    _launch(conv_state_kernel, grid, x, *args, **sizes, IS_DECODE=is_decode, num_warps=2)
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
    gating: Gating | None = None,
    is_decode: bool = False,
) -> Tensor:
    (num_tokens, key_heads, key_dim), (_, heads, value_dim) = k.shape, v.shape
    # Tensor cores would round float32.
    in_chunks = not is_decode and v.dtype.itemsize == 2 and q.dtype == k.dtype == v.dtype
    out = v.new_empty(v.shape)
    queries, keys, values, *gates = map(_by_token, (q, k, v, log_decay, beta))
    gate_args = (*gates, *(gating or (None, None, 1.0)))
    starts, scaling = query_starts.contiguous(), (key_dim**-0.5, NORM_EPS)
    results = out, state, indices.contiguous(), starts, _slot_stride(state)
    key_sizes = {
        "KEY_HEADS": key_heads,
        "HEADS": heads,
        "KEY_DIM": key_dim,
        "BLOCK_K": max(triton.next_power_of_2(key_dim), MIN_DOT_SIZE),
        "MAX_COUNT": MAX_SERIAL_TOKENS if in_chunks else NO_LIMIT,
    }
    sizes = key_sizes | {"VALUE_DIM": value_dim, "BLOCK_V": STATE_COLUMNS}
    num_blocks = heads * triton.cdiv(value_dim, STATE_COLUMNS)
    args: tuple[Any, ...] = (queries, keys, values, *gate_args, *results, num_tokens, *scaling)
    _launch(delta_rule_kernel, (num_blocks, len(indices) + 1), v, *args, **sizes)
    if in_chunks:
        chunk, turns = chunked.CHUNK.value, min(len(indices), SIDE_BY_SIDE)
        matrices = v.new_empty(num_tokens, heads, 2, chunk)
        factors = v.new_empty(num_tokens, heads, chunked.NUM_FACTORS.value, dtype=torch.float32)
        more = {"MAX_ENTRIES": _max_entries(indices), "num_stages": 2}
        args = (queries, keys, *gate_args, matrices, factors, starts, len(indices), *scaling)
        grid = heads, num_tokens // chunk + turns
        _launch(chunked.chunk_systems_kernel, grid, v, *args, **key_sizes, **more)
        args = (queries, keys, values, matrices, factors, *results, len(indices))
        _launch(chunked.chunk_scan_kernel, (num_blocks, turns), v, *args, **sizes, **more)
    return out


def _launch(kernel: Any, grid: tuple[int, ...], on: Tensor, *args: Any, **constants: Any) -> None:
    has_pdl = runtime.hardware(on.device).has_pdl
    runtime.launch(kernel, grid, on.device, *args, PDL=has_pdl, **constants)


def _by_token(x: Tensor) -> tuple[Tensor, int]:
    """A slice of a joint projection is read where it lies."""
    x = x if x[:1].is_contiguous() else x.contiguous()
    return x, x.stride(0)


def _max_entries(indices: Tensor) -> int:
    return max(triton.next_power_of_2(len(indices)), MIN_ENTRIES)


def _slot_stride(state: Tensor) -> int:
    if not state[0].is_contiguous():
        raise InvalidArgumentError("each slot of state must be contiguous")
    return state.stride(0)
