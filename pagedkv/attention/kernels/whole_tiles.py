"""Prefill's inner loop, over tiles of keys that all exist, so that no load needs a mask.

The online softmax spends half of its instructions on each row's running maximum: on finding it,
and on rescaling the output when it grows. Any number near the maximum would do, since it only
keeps the weights within range, and bf16 has the range of float32. So this loop takes the maximum
of the first tile and keeps it, as FlashDecoding++ keeps a constant. The weights then exceed 1, at
no cost in precision. Should they overflow, the caller starts again with the online softmax.
"""

import triton
import triton.language as tl

from pagedkv.attention.kernels import softmax
from pagedkv.attention.kernels.softmax import LOWEST, MINUS_INF, Queries, State
from pagedkv.attention.kernels.views import Keys, distance, find_blocks, find_offsets, load_heads

_MAX_SUM = tl.constexpr(2.0**100)  # reached by a logit about 69 above those of the first tile


@triton.jit
def attend_whole_tiles(
    queries: Queries,
    source: Keys,
    first_tile: tl.tensor,
    end_tile: tl.tensor,
    soft_cap: tl.tensor,
    L: tl.constexpr,
) -> State:
    """The state after these tiles alone. No row's window may start inside them."""
    # fp16 has too little range, and ALiBi's logits rise all along the row.
    ONLINE: tl.constexpr = queries.main.dtype == tl.float16 or L.alibi
    acc, largest, _ = softmax.empty_state(L)
    if not ONLINE:
        largest = tl.zeros_like(largest)
    sums = tl.zeros([L.rows, 4], tl.float32)  # four threads hold a row, and need not meet yet
    seen_by_all = tl.min(queries.end)
    steps, valid = tl.arange(0, L.keys), tl.full([L.keys], True, tl.int1)
    # The table is read one tile ahead. Left to the compiler, that takes half of the stages.
    any_tile = valid & (first_tile < end_tile)
    next_blocks = find_blocks(source, first_tile * L.keys + steps, any_tile, L.block_size)
    for tile in range(first_tile, end_tile):
        keys = tile * L.keys + steps
        blocks, offsets = next_blocks, find_offsets(source, keys, L.block_size)
        next_keys = tl.minimum(tile + 1, end_tile - 1) * L.keys + steps
        next_blocks = find_blocks(source, next_keys, valid, L.block_size)

        k_distance = distance(source.k, blocks, offsets, source.head)
        logits, k = softmax.score_keys(queries, source.k, keys, k_distance, valid, soft_cap, L)
        is_edge = (tile + 1) * L.keys > seen_by_all
        if ONLINE:
            if is_edge:
                logits = tl.where(keys[None, :] < queries.end[:, None], logits, MINUS_INF)
            new_largest = tl.maximum(largest, tl.max(logits, 1))
            decay = tl.exp2(largest - new_largest)[:, None]
            acc, largest, sums = acc * decay, new_largest, sums * decay
            logits -= largest[:, None]
        else:
            logits -= largest[:, None]  # here, where it fuses with the scaling
            if (tile == first_tile) | is_edge:  # one branch is faster than two
                logits = tl.where(keys[None, :] < queries.end[:, None], logits, MINUS_INF)
                shift = tl.where(tile == first_tile, tl.maximum(tl.max(logits, 1), LOWEST), 0.0)
                largest += shift
                logits -= shift[:, None]
        weights = tl.exp2(logits)
        sums += tl.sum(tl.sum(weights.reshape(L.rows, L.keys // 8, 4, 2), 1), 2)

        if L.reuses_keys:
            v = k
        else:
            v_distance = k_distance
            if not L.same_strides:
                v_distance = distance(source.v, blocks, offsets, source.head)
            v = load_heads(source.v, source.v.data + v_distance, valid, 0, L.v_tile, L.v_head_dim)
        acc = tl.dot(weights.to(k.dtype), v.to(k.dtype), acc, input_precision="ieee")
    total = tl.sum(sums, 1)
    return State(acc, tl.where(total == 0, LOWEST, largest), total)


@triton.jit
def is_in_range(state: State) -> tl.tensor:
    """False if a weight or a sum overflowed, or nearly did."""
    return tl.sum(state.total + tl.sum(tl.abs(state.acc), 1)) < _MAX_SUM
