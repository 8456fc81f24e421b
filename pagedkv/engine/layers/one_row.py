"""Which steps the kernels for one row's attention serve, and their launches."""

import torch
import triton
from torch import Tensor

from pagedkv.attention.call import Call
from pagedkv.attention.kernels.views import Partials
from pagedkv.attention.launch import arguments
from pagedkv.engine.layers.fused import launch
from pagedkv.engine.layers.kernels import one_row as kernels
from pagedkv.engine.layers.values import Rope
from pagedkv.gpu import runtime

HEAD_DIMS = (64, 128)
MIN_ROWS, MAX_ROWS = 16, 32  # of a tile, which holds all the queries of one KV head
KEYS = 64  # in a tile
# Two small programs on an SM measured faster than one with a deep pipeline, for long rows too.
STAGES = 3
PROGRAMS_PER_SM = 2
REDUCE_DIMS = 32


def serves(q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor) -> bool:
    """Only Hopper is measured, so other cards say no."""
    return (
        runtime.hardware(q.device).capability == 90
        and q.dtype.itemsize == 2
        and q.shape[2] in HEAD_DIMS
        and k.shape == v.shape == (len(q), *k_cache.shape[2:])
        and len(q) <= kernels.MAX_TOKENS.value
        and _rows(q, k) <= (MIN_ROWS if len(q) == 1 else MAX_ROWS)
        and all(x.dtype == q.dtype and x.stride(-1) == 1 for x in (q, k, v, k_cache, v_cache))
    )


def attend(call: Call, k: Tensor, v: Tensor, rope: Rope) -> None:
    """As `rope_and_write_kv` and then attention, for a call with one row and a contiguous `out`.

    The row's lengths and table must be those that the step had before its embedding was looked up.
    """
    device, (num_tokens, num_heads, head_dim) = call.q.device, call.q.shape
    num_pairs, num_kv_heads = num_tokens * num_heads, k.shape[1]
    num_parts = max(2, PROGRAMS_PER_SM * runtime.hardware(device).num_sms // num_kv_heads)
    lses = call.q.new_empty(num_parts, num_pairs, dtype=torch.float32)
    partials = Partials(lses.new_empty(num_parts, num_pairs, head_dim), lses)
    norms = (norm or (None, 0.0) for norm in (rope.q_norm, rope.k_norm))
    turns = (kernels.Turn(rope.cos, rope.sin, *norm) for norm in norms)
    layout = arguments.layout(call, _rows(call.q, k), KEYS)
    lengths = call.seq_lens, call.query_starts, call.window
    launch(
        kernels.one_row_kernel,
        (num_kv_heads, num_parts),
        device,
        *(arguments.qkv(call), arguments.view(k), arguments.view(v), *turns, partials),
        *(call.block_tables, *lengths, arguments.scaling(call)),
        L=layout,
        TOKENS=num_tokens,
        num_stages=STAGES,
    )
    launch(
        kernels.one_row_reduce_kernel,
        (num_pairs, head_dim // REDUCE_DIMS),
        device,
        *(partials, call.out, *lengths),
        L=layout,
        PAIRS=num_pairs,
        MAX_PARTS=num_parts,
        DIMS=REDUCE_DIMS,
        num_warps=1,
    )


def _rows(q: Tensor, k: Tensor) -> int:
    return max(MIN_ROWS, triton.next_power_of_2(len(q) * q.shape[1] // k.shape[1]))
