"""The online softmax over tiles of paged keys, which decode and prefill share.

A program holds `rows` (query, head) pairs that read the same KV head. Scores are kept in base 2,
so that the exponential is one instruction.

In decode a small GQA group leaves rows of the tile unused. A program then takes a pack of
neighbouring KV heads, gives each an equal share of the rows, treats each (key, head) as a key, and
masks the scores between different heads. That costs no arithmetic, and memory is read in longer
runs.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from pagedkv.attention.kernels.views import (
    Keys,
    View,
    distance,
    find_keys,
    load_heads,
    load_pairs,
    locate,
    unpack,
)

LOG2_E = tl.constexpr(math.log2(math.e))
LN_2 = tl.constexpr(math.log(2))
MINUS_INF = tl.constexpr(-math.inf)
LOWEST = tl.constexpr(-1e38)  # a finite running maximum, so that a masked tile never makes NaN


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """What a kernel is compiled for. Each is made once, so a launch hashes it by identity."""

    num_heads: tl.constexpr
    group_size: tl.constexpr
    head_dim: tl.constexpr
    v_head_dim: tl.constexpr
    main: tl.constexpr  # a head of K is loaded in two parts, of `main` and `rest` elements
    rest: tl.constexpr
    v_tile: tl.constexpr
    reuses_keys: tl.constexpr  # the main part of K is V
    block_size: tl.constexpr  # 0 for a contiguous cache, whose length must not be compiled in
    same_strides: tl.constexpr  # of K and V, which then share their address arithmetic
    rows: tl.constexpr
    keys: tl.constexpr
    transposed: tl.constexpr
    dot_bits: tl.constexpr  # 0 multiplies in the dtype of q; 16 and 32 in that kind of float
    paired: tl.constexpr  # V is fp8, and is read by `load_pairs`
    # Where two warpgroups share the columns of a wide output, the compiler has each compute all
    # the scores if it sees them flow into another product. A branch or an addition hides that.
    hides_chain: tl.constexpr
    alibi: tl.constexpr


class Scaling(NamedTuple):
    """What shapes the scores and multiplies the output. All but the first two may be None."""

    scores: float
    output: float
    k_scale: Any  # pointers to further factors
    v_scale: Any
    soft_cap: Any
    slopes: Any  # ALiBi's: [batch, heads]
    slopes_stride: Any


class Queries(NamedTuple):
    """A program's queries, and the keys from `first` up to `end` that each of them sees."""

    main: Any  # [rows, main]
    rest: Any  # [rows, rest]
    scale: Any  # [rows]
    first: Any  # [rows]
    end: Any
    slope: Any  # [rows]; this and the next are set by `add_alibi`, and unused without it
    position: Any


class State(NamedTuple):
    """The running softmax of each row."""

    acc: Any  # the weighted sum of values: [rows, v_tile], or its transpose
    largest: Any  # score
    total: Any  # of the weights


@triton.jit
def visible_keys(
    positions: tl.tensor, seq_len: tl.tensor, window: tl.tensor, reach: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The first key that a query sees, and the one after its last. Both limits may be None."""
    first = 0 * positions
    end = first + seq_len
    if window is not None:
        first = tl.maximum(positions - (window - 1), 0)
    if reach is not None:
        end = tl.minimum(positions, seq_len - 1 - reach) + reach + 1
    return first, end


@triton.jit
def load_queries(
    q: View,
    where: tl.tuple,
    valid: tl.tensor,
    bounds: tl.tuple,
    scaling: Scaling,
    L: tl.constexpr,
) -> Queries:
    """The queries at (outer, token, head), with the `bounds` that `visible_keys` gave."""
    heads = locate(q, where[0], where[1], where[2])
    main = load_heads(q, heads, valid, 0, L.main, L.head_dim)
    rest = main
    if L.rest > 0:
        rest = load_heads(q, heads, valid, L.main, L.rest, L.head_dim)
    scale = tl.full([L.rows], scaling.scores, tl.float32)
    if scaling.k_scale is not None:
        scale *= tl.load(scaling.k_scale).to(tl.float32)
    if L.dot_bits == 16:
        # fp8 widens fastest to fp16, which has less range than bf16: move each query into it.
        largest = tl.maximum(tl.max(tl.abs(main), 1), tl.max(tl.abs(rest), 1)).to(tl.float32)
        unit = tl.exp2(tl.floor(tl.log2(tl.maximum(largest, 1e-20))) - 8)
        main = (main.to(tl.float32) / unit[:, None]).to(tl.float16)
        rest = (rest.to(tl.float32) / unit[:, None]).to(tl.float16)
        scale *= unit
    if L.dot_bits == 32:
        main, rest = main.to(tl.float32), rest.to(tl.float32)
    return Queries(main, rest, scale, bounds[0], bounds[1], scale, bounds[1])


@triton.jit
def add_alibi(
    queries: Queries, scaling: Scaling, where: tl.tuple, valid: tl.tensor, positions: tl.tensor
) -> Queries:
    """Give the queries their positions, and the slopes of their (batch row, head)."""
    row, head = where
    slopes = scaling.slopes + tl.cast(row, tl.int64) * scaling.slopes_stride + head
    slope = tl.load(slopes, mask=valid, other=0.0).to(tl.float32) * LOG2_E
    main, rest, scale, first, end, _, _ = queries
    return Queries(main, rest, scale, first, end, slope, positions)


@triton.jit
def empty_state(L: tl.constexpr) -> State:
    return State(
        tl.zeros([L.v_tile, L.rows] if L.transposed else [L.rows, L.v_tile], tl.float32),
        tl.full([L.rows], LOWEST, tl.float32),
        tl.zeros([L.rows], tl.float32),
    )


@triton.jit
def attend(
    state: State,
    queries: Queries,
    source: Keys,
    start: tl.tensor,
    end: tl.tensor,
    soft_cap: tl.tensor,
    L: tl.constexpr,
    MASKED: tl.constexpr,
    first_read: tl.tensor = None,
) -> State:
    """Add the keys from `start` up to `end`. Unless MASKED, they are whole tiles that all rows see.

    No slot outside that range is read, since it may hold NaN, and 0 * NaN is NaN. Nor is one
    before `first_read`, which lets the tiles start ahead of the keys that exist.
    """
    KEY_AXIS: tl.constexpr = 0 if L.transposed else 1
    acc, largest, total = state
    if L.paired:
        acc, acc_odd = acc.reshape(L.rows, L.v_tile // 2, 2).split()
    visible_end = tl.minimum(queries.end, end)
    steps, head = unpack(source, tl.arange(0, L.keys))  # the same in every tile
    keys_per_tile = tl.full([], L.keys, tl.int32)
    if source.pack_bits is not None:
        keys_per_tile >>= source.pack_bits
    for tile in range(tl.cdiv(end - start, keys_per_tile)):
        keys = start + tile * keys_per_tile + steps
        valid = keys < end if MASKED else tl.full([L.keys], True, tl.int1)
        if first_read is not None:
            valid &= keys >= first_read
        blocks, offsets = find_keys(source, keys, valid, L.block_size)

        k_distance = distance(source.k, blocks, offsets, head)
        scores, k = score_keys(queries, source.k, keys, k_distance, valid, soft_cap, L)
        if MASKED and L.hides_chain:
            if _is_edge(queries, source, start + tile * keys_per_tile, visible_end, L):
                scores = _mask(scores, queries, source, keys, head, visible_end, L)
        elif MASKED:
            scores = _mask(scores, queries, source, keys, head, visible_end, L)

        new_largest = tl.maximum(largest, tl.max(scores, KEY_AXIS))
        weights = tl.exp2(scores - tl.expand_dims(new_largest, KEY_AXIS))
        decay = tl.exp2(largest - new_largest)
        largest = new_largest
        total = total * decay + tl.sum(weights, KEY_AXIS)
        acc *= tl.expand_dims(decay, KEY_AXIS)

        v_distance = k_distance if L.same_strides else distance(source.v, blocks, offsets, head)
        v_heads = source.v.data + v_distance
        if L.reuses_keys:
            v = k
        elif L.paired:
            v, v_odd = load_pairs(v_heads, valid, L.v_tile, L.v_head_dim)
            acc_odd = tl.dot(weights.to(v.dtype), v_odd, acc_odd * decay[:, None])
        else:
            v = load_heads(source.v, v_heads, valid, 0, L.v_tile, L.v_head_dim).to(k.dtype)
        if L.transposed:
            acc = tl.dot(v.T, weights.to(v.dtype), acc, input_precision="ieee")
        else:
            acc = tl.dot(weights.to(v.dtype), v, acc, input_precision="ieee")
    if L.paired:
        acc = tl.interleave(acc, acc_odd)
    return State(acc, largest, total)


@triton.jit
def score_keys(
    queries: Queries,
    cache: View,
    keys: tl.tensor,
    distances: tl.tensor,
    valid: tl.tensor,
    soft_cap: tl.tensor,
    L: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The scores of these keys, which lie at `distances` into the cache, and their main part."""
    heads = cache.data + distances
    k = load_heads(cache, heads, valid, 0, L.main, L.head_dim).to(queries.main.dtype)
    scores = _scores(queries.main, k, None, L)
    if L.rest > 0:
        k_rest = load_heads(cache, heads, valid, L.main, L.rest, L.head_dim)
        if L.hides_chain:
            scores = tl.fma(_scores(queries.rest, k_rest.to(k.dtype), None, L), 1.0, scores)
        else:
            scores = _scores(queries.rest, k_rest.to(k.dtype), scores, L)
    KEY_AXIS: tl.constexpr = 0 if L.transposed else 1
    scores = to_base_2(scores, tl.expand_dims(queries.scale, KEY_AXIS), soft_cap)
    if L.alibi:
        apart = tl.expand_dims(queries.position, KEY_AXIS) - tl.expand_dims(keys, 1 - KEY_AXIS)
        scores -= tl.expand_dims(queries.slope, KEY_AXIS) * tl.abs(apart).to(tl.float32)
    return scores, k


@triton.jit
def finish(state: State, scaling: Scaling, L: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The output [rows, v_tile] and its base-2 log-sum-exp: zeros and -inf if no key was seen."""
    acc, largest, total = state
    if L.transposed:
        acc = acc.T
    factor, lse = normalise(largest, total)
    factor *= scaling.output
    if scaling.v_scale is not None:
        factor *= tl.load(scaling.v_scale).to(tl.float32)
    return acc * factor[:, None], lse


@triton.jit
def normalise(largest: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The factor that makes the weights sum to one, and their base-2 log-sum-exp."""
    empty = total == 0
    total = tl.where(empty, 1.0, total)
    return 1 / total, tl.where(empty, MINUS_INF, largest + tl.log2(total))


@triton.jit
def _is_edge(
    queries: Queries, source: Keys, start: tl.tensor, end: tl.tensor, L: tl.constexpr
) -> tl.tensor:
    """Whether some row does not see all of the tile at `start`."""
    is_edge = (start < tl.max(queries.first)) | (start + L.keys > tl.min(end))
    if source.pack_bits is not None:
        is_edge |= source.pack_bits > 0
    return is_edge


@triton.jit
def _mask(
    scores: tl.tensor,
    queries: Queries,
    source: Keys,
    keys: tl.tensor,
    heads: tl.tensor,
    end: tl.tensor,
    L: tl.constexpr,
) -> tl.tensor:
    KEY_AXIS: tl.constexpr = 0 if L.transposed else 1
    ROW_AXIS: tl.constexpr = 1 - KEY_AXIS
    key = tl.expand_dims(keys, ROW_AXIS)
    visible = key >= tl.expand_dims(queries.first, KEY_AXIS)
    visible &= key < tl.expand_dims(end, KEY_AXIS)
    if source.pack_bits is not None:
        own_head = source.head + (tl.arange(0, L.rows) << source.pack_bits) // L.rows
        visible &= tl.expand_dims(heads, ROW_AXIS) == tl.expand_dims(own_head, KEY_AXIS)
    return tl.where(visible, scores, MINUS_INF)


@triton.jit
def _scores(q: tl.tensor, k: tl.tensor, acc: tl.tensor, L: tl.constexpr) -> tl.tensor:
    if L.transposed:
        scores = tl.dot(k, q.T, acc, input_precision="ieee")
    else:
        scores = tl.dot(q, k.T, acc, input_precision="ieee")
    return scores


@triton.jit
def to_base_2(scores: tl.tensor, scale: tl.tensor, soft_cap: tl.tensor) -> tl.tensor:
    if soft_cap is None:
        scores *= scale * LOG2_E
    else:
        scores = _tanh(scores * (scale / soft_cap)) * (soft_cap * LOG2_E)
    return scores


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near zero the exponential form cancels, which a large cap would magnify; so use a series."""
    decay = tl.exp2(tl.abs(x) * -2 * LOG2_E)
    far = tl.where(x < 0, decay - 1, 1 - decay) / (1 + decay)
    square = x * x
    return tl.where(square < 0.01, x + x * square * (square * (2 / 15) - 1 / 3), far)
