"""Attention for one token and any drafts: QK-norm, rotation, the KV write, split-KV's first stage.

Such a step waits for latency, not for memory. So these are one kernel, and each program has a tile
of cached keys in its registers before the queries exist. With three such parts::

    keys    | tile | tile | tile |  a third  |  a third  |  a third  | new |
    part       1      2      3         1           2           3        0

The lengths, the table and the cached keys are read early, so no running kernel may write them.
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

MAX_TOKENS = tl.constexpr(16)  # a tile of new keys
_LENGTHS = ["seq_len_ptr", "query_starts"]


class Turn(NamedTuple):
    """A `Rope` for the queries or for the keys."""

    cos: Any
    sin: Any
    norm: Any  # may be None
    eps: Any


class Span(NamedTuple):
    """The row's keys."""

    start: Any  # the first that a query sees
    end: Any  # of the cached ones
    num_new: Any  # the step's other tokens are padding
    num_parts: Any  # that there is work for


@triton.jit(do_not_specialize=["window"], do_not_specialize_on_alignment=["table", *_LENGTHS])
def one_row_kernel(
    qkv: Operands,  # the step's queries, and the caches
    k: View,
    v: View,
    q_turn: Turn,
    k_turn: Turn,
    partials: Partials,
    table: tl.tensor,
    seq_len_ptr: tl.tensor,  # with the new tokens; 0 for padding
    query_starts: tl.tensor,  # None for one token
    window: tl.tensor,
    scaling: Scaling,
    L: tl.constexpr,
    TOKENS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is (KV heads, parts)."""
    release_successor(PDL)
    kv_head, part = tl.program_id(0), tl.program_id(1)
    span = _span(seq_len_ptr, query_starts, window, L)
    if part < span.num_parts:
        source = Keys(qkv.k, qkv.v, table, 0, 0 * part, kv_head, None)
        if part == 0:
            new, turns = (k, v), (q_turn, k_turn)
            result = _attend_to_new(
                qkv.q, new, turns, source, span, window, scaling, L, TOKENS, PDL
            )
        else:
            result = _attend_to_cached(qkv.q, q_turn, source, span, window, scaling, L, TOKENS, PDL)
        tokens, heads = _pairs(kv_head, L, TOKENS)
        index = (part * TOKENS + tokens) * L.num_heads + heads
        store_partial(partials, index, tl.arange(0, L.rows) < TOKENS * L.group_size, result, L)


@triton.jit(do_not_specialize=["window"], do_not_specialize_on_alignment=_LENGTHS)
def one_row_reduce_kernel(
    partials: Partials,
    out_ptr: tl.tensor,
    seq_len_ptr: tl.tensor,
    query_starts: tl.tensor,
    window: tl.tensor,
    L: tl.constexpr,
    PAIRS: tl.constexpr,
    MAX_PARTS: tl.constexpr,
    DIMS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program for each (token, head), and each `DIMS` of its values."""
    release_successor(PDL)
    num_parts = _span(seq_len_ptr, query_starts, window, L).num_parts
    pair, dims = tl.program_id(0), tl.program_id(1) * DIMS + tl.arange(0, DIMS)
    parts = tl.arange(0, triton.next_power_of_2(MAX_PARTS))
    index, present = parts * PAIRS + pair, parts < tl.minimum(num_parts, MAX_PARTS)

    wait_for_predecessor(PDL)
    lses = tl.load(partials.lse + index, present, MINUS_INF)
    outs = tl.load(partials.out + index[:, None] * L.v_tile + dims[None, :], present[:, None], 0.0)
    weights = tl.exp2(lses - tl.max(lses))  # part 0 is never empty
    out = tl.sum(weights[:, None] * outs, 0) / tl.sum(weights)
    tl.store(out_ptr + pair * L.head_dim + dims, out)


@triton.jit
def _span(
    seq_len_ptr: tl.tensor, query_starts: tl.tensor, window: tl.tensor, L: tl.constexpr
) -> Span:
    seq_len = tl.load(seq_len_ptr)
    num_new = tl.minimum(seq_len, 1) if query_starts is None else tl.load(query_starts + 1)
    end = seq_len - num_new
    start = 0 * end if window is None else tl.maximum(end - (window - 1), 0)
    return Span(start, end, num_new, tl.cdiv(end - start, L.keys) + 1)


@triton.jit
def _pairs(kv_head: tl.tensor, L: tl.constexpr, TOKENS: tl.constexpr) -> tl.tuple:
    """The token and the query head of each row of a tile. Spare rows repeat the last."""
    pairs = tl.minimum(tl.arange(0, L.rows), TOKENS * L.group_size - 1)
    tokens = 0 * pairs if TOKENS == 1 else pairs // L.group_size
    return tokens, (kv_head - tokens) * L.group_size + pairs


@triton.jit
def _attend_to_new(
    q: View,
    new: tl.tuple,
    turns: tl.tuple,
    source: Keys,
    span: Span,
    window: tl.tensor,
    scaling: Scaling,
    L: tl.constexpr,
    TOKENS: tl.constexpr,
    PDL: tl.constexpr,
) -> tl.tuple:
    """Store the new keys and values, and attend to them. Padding gets zeros, with some weight."""
    tokens, heads = _pairs(source.head, L, TOKENS)
    lines, dims = tl.arange(0, MAX_TOKENS), tl.arange(0, L.head_dim)[None, :]
    keys, kv_heads = tl.minimum(lines, TOKENS - 1), source.head + 0 * lines
    is_new = lines < span.num_new
    blocks, offsets = find_keys(source, span.end + keys, is_new, L.block_size)
    q_norm, k_norm = _load_norm(turns[0], heads, L), _load_norm(turns[1], kv_heads, L)

    wait_for_predecessor(PDL)
    v = tl.load(locate(new[1], 0, keys, kv_heads)[:, None] + dims)
    q_halves = _load_both_ways(q, tokens, heads, L)
    k_halves = _load_both_ways(new[0], keys, kv_heads, L)
    queries, k = _turn(q_halves, tokens, q_norm, turns[0]), _turn(k_halves, keys, k_norm, turns[1])
    tl.store(locate(source.k, blocks, offsets, kv_heads)[:, None] + dims, k, is_new[:, None])
    tl.store(locate(source.v, blocks, offsets, kv_heads)[:, None] + dims, v, is_new[:, None])
    if TOKENS == 1:  # attention to one key gives its value, and its score
        out = v.to(tl.float32)
        lse = tl.sum(queries.to(tl.float32) * k.to(tl.float32), 1) * (scaling.scores * LOG2_E)
    else:
        first, end = softmax.visible_keys(tokens, span.num_new, window, 0)
        visible = (lines[None, :] >= first[:, None]) & (lines[None, :] < end[:, None])
        state = _first_tile(queries, k, tl.where(is_new[:, None], v, 0.0), visible, scaling, L)
        out, lse = softmax.finish(state, scaling, L)
    is_real = tokens < span.num_new
    return tl.where(is_real[:, None], out, 0.0), tl.where(is_real, lse, 0.0)


@triton.jit
def _attend_to_cached(
    q: View,
    turn: Turn,
    source: Keys,
    span: Span,
    window: tl.tensor,
    scaling: Scaling,
    L: tl.constexpr,
    TOKENS: tl.constexpr,
    PDL: tl.constexpr,
) -> tl.tuple:
    tokens, heads = _pairs(source.head, L, TOKENS)
    part, num_parts = tl.program_id(1) - 1, tl.num_programs(1) - 1
    keys = span.start + part * L.keys + tl.arange(0, L.keys)
    valid = keys < span.end
    blocks, offsets = find_keys(source, keys, valid, L.block_size)
    k_heads = locate(source.k, blocks, offsets, source.head)
    v_heads = locate(source.v, blocks, offsets, source.head)
    k = load_heads(source.k, k_heads, valid, 0, L.head_dim, L.head_dim)
    v = load_heads(source.v, v_heads, valid, 0, L.head_dim, L.head_dim)
    norm = _load_norm(turn, heads, L)

    wait_for_predecessor(PDL)
    turned = _turn(_load_both_ways(q, tokens, heads, L), tokens, norm, turn)
    turned = turned.to(tl.float32) if L.dot_bits == 32 else turned
    if TOKENS == 1:
        firsts, ends, visible = tokens, span.end + tokens, valid[None, :]
    else:
        firsts, ends = softmax.visible_keys(span.end + tokens, span.end, window, None)
        ends = tl.where(tokens < span.num_new, ends, 0)
        visible = (keys[None, :] >= firsts[:, None]) & (keys[None, :] < ends[:, None])
    state = _first_tile(turned, k, v, visible, scaling, L)

    start = span.start + num_parts * L.keys
    if start < span.end:
        share = tl.cdiv(span.end - start, num_parts)
        scale = tl.full([L.rows], scaling.scores, tl.float32)
        queries = Queries(turned, turned, scale, firsts, ends, scale, ends)
        first, last = start + part * share, tl.minimum(start + (part + 1) * share, span.end)
        state = softmax.attend(state, queries, source, first, last, None, L, MASKED=True)
    return softmax.finish(state, scaling, L)


@triton.jit
def _first_tile(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, visible: tl.tensor, scaling: Scaling, L: tl.constexpr
) -> State:
    if L.dot_bits == 32:
        q, k, v = q.to(tl.float32), k.to(tl.float32), v.to(tl.float32)
    scores = tl.dot(q, k.T, input_precision="ieee")
    scores = tl.where(visible, scores * (scaling.scores * LOG2_E), MINUS_INF)
    largest = tl.maximum(tl.max(scores, 1), LOWEST)
    weights = tl.exp2(scores - largest[:, None])
    acc = tl.dot(weights.to(v.dtype), v, input_precision="ieee")
    return State(acc, largest, tl.sum(weights, 1))


@triton.jit
def _load_norm(turn: Turn, heads: tl.tensor, L: tl.constexpr) -> tl.tuple:
    if turn.norm is None:
        weights = tl.full([1, 1], 1, tl.float32), tl.full([1, 1], 1, tl.float32)
    else:
        weights = _load_both_ways(View(turn.norm, 0, 0, 0, 1), 0, tl.zeros_like(heads), L)
    return weights


@triton.jit
def _load_both_ways(source: View, tokens: tl.tensor, heads: tl.tensor, L: tl.constexpr) -> tl.tuple:
    """Some heads, and the same with their halves swapped."""
    starts, dims = locate(source, 0, tokens, heads)[:, None], tl.arange(0, L.head_dim)[None, :]
    return tl.load(starts + dims), tl.load(starts + (dims + L.head_dim // 2) % L.head_dim)


@triton.jit
def _turn(both_ways: tl.tuple, tokens: tl.tensor, norm: tl.tuple, turn: Turn) -> tl.tensor:
    heads, swapped = both_ways[0].to(tl.float32), both_ways[1].to(tl.float32)
    HALF: tl.constexpr = heads.shape[1] // 2
    dims = tl.arange(0, 2 * HALF)[None, :]
    angles = tokens[:, None] * HALF + dims % HALF
    cos, sin = tl.load(turn.cos + angles), tl.load(turn.sin + angles)
    turned = heads * norm[0] * cos + swapped * norm[1] * tl.where(dims < HALF, -sin, sin)
    if turn.norm is not None:
        turned *= tl.rsqrt(tl.sum(heads * heads, 1, keep_dims=True) / heads.shape[1] + turn.eps)
    return turned.to(both_ways[0].dtype)
