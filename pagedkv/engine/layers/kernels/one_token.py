"""Attention for a step of one token: QK-norm, rotation, the KV write and split-KV's first stage.

Such a step waits for latency, not for memory. So these are one kernel, and each program has a tile
of cached keys in its registers before the query exists. With three such parts::

    keys    | tile | tile | tile |  a third  |  a third  |  a third  | new |
    part       1      2      3         1           2           3        0

The length, the table and the cached keys are read early, so no running kernel may write them.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from pagedkv.attention.kernels import softmax
from pagedkv.attention.kernels.softmax import LOG2_E, LOWEST, MINUS_INF, Queries, Scaling, State
from pagedkv.attention.kernels.split import store_partial
from pagedkv.attention.kernels.views import (
    Keys,
    Operands,
    Partials,
    View,
    find_keys,
    load_heads,
    locate,
)
from pagedkv.gpu.pdl import release_successor, wait_for_predecessor


class Turn(NamedTuple):
    """A `Rope` for the queries or for the key."""

    cos: Any
    sin: Any
    norm: Any  # may be None
    eps: Any


@triton.jit(do_not_specialize=["window"], do_not_specialize_on_alignment=["table", "seq_len_ptr"])
def one_token_kernel(
    qkv: Operands,  # the token's queries, and the caches
    k: View,
    v: View,
    q_turn: Turn,
    k_turn: Turn,
    partials: Partials,
    table: tl.tensor,
    seq_len_ptr: tl.tensor,  # with the new token; 0 for padding
    window: tl.tensor,
    scaling: Scaling,
    L: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is (KV heads, parts)."""
    release_successor(PDL)
    kv_head, part = tl.program_id(0), tl.program_id(1)
    start, end, num_parts = _cached_keys(seq_len_ptr, window, L)
    if part < num_parts:
        source = Keys(qkv.k, qkv.v, table, 0, 0 * part, kv_head, None)
        if part == 0:
            result = _attend_to_new(qkv.q, (k, v), (q_turn, k_turn), source, end, scaling, L, PDL)
        else:
            span = start, end
            result = _attend_to_cached(qkv.q, q_turn, source, span, scaling, L, PDL)
        rows = tl.arange(0, L.rows)
        index = part * L.num_heads + kv_head * L.group_size + rows
        store_partial(partials, index, rows < L.group_size, result, L)


@triton.jit(do_not_specialize=["window"], do_not_specialize_on_alignment=["seq_len_ptr"])
def one_token_reduce_kernel(
    partials: Partials,
    out: View,
    seq_len_ptr: tl.tensor,
    window: tl.tensor,
    L: tl.constexpr,
    MAX_PARTS: tl.constexpr,
    DIMS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program for each head, and each `DIMS` of its values."""
    release_successor(PDL)
    _, _, num_parts = _cached_keys(seq_len_ptr, window, L)
    head, dims = tl.program_id(0), tl.program_id(1) * DIMS + tl.arange(0, DIMS)
    parts = tl.arange(0, triton.next_power_of_2(MAX_PARTS))
    index, present = parts * L.num_heads + head, parts < tl.minimum(num_parts, MAX_PARTS)

    wait_for_predecessor(PDL)
    lses = tl.load(partials.lse + index, present, MINUS_INF)
    outs = tl.load(partials.out + index[:, None] * L.v_tile + dims[None, :], present[:, None], 0.0)
    weights = tl.exp2(lses - tl.max(lses))  # part 0 is never empty
    tl.store(locate(out, 0, 0, head) + dims, tl.sum(weights[:, None] * outs, 0) / tl.sum(weights))


@triton.jit
def _cached_keys(seq_len_ptr: tl.tensor, window: tl.tensor, L: tl.constexpr) -> tl.tuple:
    """The first that the token sees, their end, and the parts that there is work for."""
    seq_len = tl.load(seq_len_ptr)
    start, end = 0 * seq_len if window is None else tl.maximum(seq_len - window, 0), seq_len - 1
    return start, end, tl.cdiv(tl.maximum(end - start, 0), L.keys) + 1


@triton.jit
def _attend_to_new(
    q: View,
    new: tl.tuple,
    turns: tl.tuple,
    source: Keys,
    position: tl.tensor,
    scaling: Scaling,
    L: tl.constexpr,
    PDL: tl.constexpr,
) -> tl.tuple:
    """Store the token's key and value. Attention to them alone gives the value, and the score."""
    rows, dims = tl.arange(0, L.rows), tl.arange(0, L.head_dim)[None, :]
    is_real, heads = position >= 0, source.head + 0 * rows
    block, offset = find_keys(source, tl.maximum(position, 0), is_real, L.block_size)
    q_norm, k_norm = _load_norm(turns[0], L), _load_norm(turns[1], L)

    wait_for_predecessor(PDL)
    value = tl.load(locate(new[1], 0, 0, heads)[:, None] + dims)
    query_halves, key_halves = _load_group(q, source.head, L), _load_both_ways(new[0], heads, L)
    queries, key = _turn(query_halves, q_norm, turns[0]), _turn(key_halves, k_norm, turns[1])
    stores = (rows == 0)[:, None] & is_real
    tl.store(locate(source.k, block, offset, heads)[:, None] + dims, key, stores)
    tl.store(locate(source.v, block, offset, heads)[:, None] + dims, value, stores)
    scores = tl.sum(queries.to(tl.float32) * key.to(tl.float32), 1) * (scaling.scores * LOG2_E)
    return tl.where(is_real, value.to(tl.float32), 0.0), tl.where(is_real, scores, 0.0)


@triton.jit
def _attend_to_cached(
    q: View,
    turn: Turn,
    source: Keys,
    span: tl.tuple,
    scaling: Scaling,
    L: tl.constexpr,
    PDL: tl.constexpr,
) -> tl.tuple:
    start, end = span
    part, num_parts = tl.program_id(1) - 1, tl.num_programs(1) - 1
    keys = start + part * L.keys + tl.arange(0, L.keys)
    valid = keys < end
    blocks, offsets = find_keys(source, keys, valid, L.block_size)
    k_heads = locate(source.k, blocks, offsets, source.head)
    v_heads = locate(source.v, blocks, offsets, source.head)
    k = load_heads(source.k, k_heads, valid, 0, L.head_dim, L.head_dim)
    v = load_heads(source.v, v_heads, valid, 0, L.head_dim, L.head_dim)
    norm = _load_norm(turn, L)

    wait_for_predecessor(PDL)
    turned = _turn(_load_group(q, source.head, L), norm, turn)
    if L.dot_bits == 32:
        turned, k, v = turned.to(tl.float32), k.to(tl.float32), v.to(tl.float32)
    scores = tl.dot(turned, k.T, input_precision="ieee") * (scaling.scores * LOG2_E)
    scores = tl.where(valid[None, :], scores, MINUS_INF)
    largest = tl.maximum(tl.max(scores, 1), LOWEST)
    weights = tl.exp2(scores - largest[:, None])
    acc = tl.dot(weights.to(v.dtype), v, input_precision="ieee")
    state = State(acc, largest, tl.sum(weights, 1))

    start += num_parts * L.keys
    if start < end:
        share = tl.cdiv(end - start, num_parts)
        scale = tl.full([L.rows], scaling.scores, tl.float32)
        ends = end + tl.zeros([L.rows], tl.int32)
        queries = Queries(turned, turned, scale, 0 * ends, ends, scale, ends)
        first, last = start + part * share, tl.minimum(start + (part + 1) * share, end)
        state = softmax.attend(state, queries, source, first, last, None, L, MASKED=True)
    return softmax.finish(state, scaling, L)


@triton.jit
def _load_norm(turn: Turn, L: tl.constexpr) -> tl.tuple:
    if turn.norm is None:
        weights = tl.full([1, 1], 1, tl.float32), tl.full([1, 1], 1, tl.float32)
    else:
        weights = _load_both_ways(View(turn.norm, 0, 0, 0, 1), tl.zeros([L.rows], tl.int32), L)
    return weights


@triton.jit
def _load_group(q: View, kv_head: tl.tensor, L: tl.constexpr) -> tl.tuple:
    """Rows past the group's end repeat its last head."""
    members = tl.minimum(tl.arange(0, L.rows), L.group_size - 1)
    return _load_both_ways(q, kv_head * L.group_size + members, L)


@triton.jit
def _load_both_ways(source: View, heads: tl.tensor, L: tl.constexpr) -> tl.tuple:
    """Some heads, and the same with their halves swapped."""
    starts, dims = locate(source, 0, 0, heads)[:, None], tl.arange(0, L.head_dim)[None, :]
    return tl.load(starts + dims), tl.load(starts + (dims + L.head_dim // 2) % L.head_dim)


@triton.jit
def _turn(both_ways: tl.tuple, norm: tl.tuple, turn: Turn) -> tl.tensor:
    heads, swapped = both_ways[0].to(tl.float32), both_ways[1].to(tl.float32)
    HALF: tl.constexpr = heads.shape[1] // 2
    dims = tl.arange(0, 2 * HALF)[None, :].broadcast_to(heads.shape)
    cos, sin = tl.load(turn.cos + dims % HALF), tl.load(turn.sin + dims % HALF)
    turned = heads * norm[0] * cos + swapped * norm[1] * tl.where(dims < HALF, -sin, sin)
    if turn.norm is not None:
        turned *= tl.rsqrt(tl.sum(heads * heads, 1, keep_dims=True) / heads.shape[1] + turn.eps)
    return turned.to(both_ways[0].dtype)
