"""`flash`: split-KV attention in which every tile keeps the same number of samples.

A worker leaves a partial result for each row that it touches, in slot `row + worker`. Both only
rise along the batch's tiles, so no two share a slot, and a row's slots are consecutive.
"""

import triton
import triton.language as tl

from pagedkv.attention.kernels import softmax
from pagedkv.attention.kernels.reduce import _merge
from pagedkv.attention.kernels.sampled import noise, scores
from pagedkv.attention.kernels.sampled.scores import Tile
from pagedkv.attention.kernels.sampled.shares import Lengths, run_of, span_of, tiles_before
from pagedkv.attention.kernels.softmax import LN_2, Scaling, State
from pagedkv.attention.kernels.split import store_partial
from pagedkv.attention.kernels.views import Keys, Operands, Partials, Results, load_heads, locate
from pagedkv.gpu.pdl import release_successor, wait_for_predecessor

PARTS = tl.constexpr(32)  # that are merged at a time


@triton.jit(
    do_not_specialize=[
        "table_stride", "batch_size", "capacity", "window", "min_length",
        "seed_stride", "layer", "num_samples",
    ],
    do_not_specialize_on_alignment=["tables", "seq_lens", "seeds"],
)  # fmt: skip
def flash_kernel(
    qkv: Operands,
    partials: Partials,
    scaling: Scaling,
    tables: tl.tensor,
    table_stride: tl.tensor,
    seq_lens: tl.tensor,
    batch_size: tl.tensor,
    capacity: tl.tensor,
    window: tl.tensor,
    min_length: tl.tensor,
    seeds: tl.tensor,
    seed_stride: tl.tensor,
    layer: tl.tensor,
    num_samples: tl.tensor,
    L: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each worker attends to samples from its run of tiles."""
    head_tile = scores.this_head_tile(L)
    wait_for_predecessor(PDL)
    release_successor(PDL)
    lengths = Lengths(seq_lens, batch_size, capacity, window, min_length)
    row, start, remaining = run_of(lengths, head_tile.worker, head_tile.num_workers, L.keys)
    while remaining > 0:
        span = span_of(lengths, row, L.keys)
        end = tl.minimum(span.num_tiles, start + remaining)
        if end > start:
            where, bounds = (0, row, head_tile.heads), (span.first, span.end)
            queries = softmax.load_queries(qkv.q, where, head_tile.valid, bounds, scaling, L)
            source = Keys(qkv.k, qkv.v, tables, table_stride, row, head_tile.kv_head, None)
            seed = tl.load(seeds + row.to(tl.int64) * seed_stride)
            stream = noise.stream_of(seed, layer, span.end - 1)
            budget = tl.maximum(num_samples // span.num_tiles, 1).to(tl.float32)
            state = softmax.empty_state(L)
            for index in range(start, end):
                tile = scores.score_tile(queries, source, index, scaling.soft_cap, L)
                offsets = noise.offset_of(stream, head_tile.heads, index)
                state = _add_samples(
                    state, tile, source, head_tile.valid, offsets, budget, queries.main.dtype, L
                )
            slots = (row + head_tile.worker).to(tl.int64) * L.num_heads + head_tile.heads
            store_partial(partials, slots, head_tile.valid, softmax.finish(state, scaling, L), L)
        remaining -= end - start
        row, start = row + 1, tl.zeros_like(start)


@triton.jit(
    do_not_specialize=["num_workers", "batch_size", "capacity", "window", "min_length"],
    do_not_specialize_on_alignment=["seq_lens"],
)
def join_kernel(
    partials: Partials,
    results: Results,
    num_workers: tl.tensor,
    seq_lens: tl.tensor,
    batch_size: tl.tensor,
    capacity: tl.tensor,
    window: tl.tensor,
    min_length: tl.tensor,
    L: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is (rows, heads). Each merges what the workers left, by its log-sum-exp."""
    row, head = tl.program_id(0), tl.program_id(1)
    release_successor(PDL)
    # The first stage released this kernel only after its own wait, so the lengths are complete.
    lengths = Lengths(seq_lens, batch_size, capacity, window, min_length)
    span = span_of(lengths, row, L.keys)
    if span.is_sampled:
        share = tl.maximum(tl.cdiv(tiles_before(lengths, batch_size, L.keys), num_workers), 1)
        low = tiles_before(lengths, row, L.keys)
        first_worker, end_worker = low // share, tl.cdiv(low + span.num_tiles, share)
        num_parts = tl.where(span.num_tiles > 0, end_worker - first_worker, 0)
        wait_for_predecessor(PDL)

        out, dims = results.out, tl.arange(0, L.v_tile)
        index = (row + first_worker).to(tl.int64) * L.num_heads + head
        values = (partials.out + index * L.v_tile + dims, L.num_heads * L.v_tile, dims < L.v_tile)
        merged, lse = _merge(values, (partials.lse + index, L.num_heads, 1), num_parts, PARTS)
        elements = locate(out, 0, row, head) + dims.to(tl.int64) * out.dim
        tl.store(elements, merged.to(out.data.dtype.element_ty), mask=dims < L.v_head_dim)
        if results.lse is not None:
            tl.store(locate(results.lse, 0, row, head), lse * LN_2)
    else:
        wait_for_predecessor(PDL)  # or the next kernel might overtake the first stage


@triton.jit
def _add_samples(
    state: State,
    tile: Tile,
    source: Keys,
    valid: tl.tensor,
    offsets: tl.tensor,
    budget: tl.tensor,
    DTYPE: tl.constexpr,
    L: tl.constexpr,
) -> State:
    """The online softmax's update, with `budget` samples that stand for the whole tile."""
    tile_largest = tl.max(tile.scores, 1)
    weights = tl.exp2(tile.scores - tile_largest[:, None])
    mass = tl.sum(weights, 1)
    expected = weights * tl.where(valid, budget / mass, 0.0)[:, None]
    running = offsets[:, None] + tl.cumsum(expected, 1)
    counts = tl.floor(running) - tl.floor(running - expected)
    v_heads = locate(source.v, tile.blocks, tile.offsets, source.head)
    v = load_heads(source.v, v_heads, tl.max(counts, 0) > 0, 0, L.v_tile, L.v_head_dim).to(DTYPE)

    largest = tl.maximum(state.largest, tile_largest)
    decay = tl.exp2(state.largest - largest)
    mass *= tl.exp2(tile_largest - largest)
    weights = (counts * (mass / budget)[:, None]).to(DTYPE)
    acc = tl.dot(weights, v, state.acc * decay[:, None], input_precision="ieee")
    return State(acc, largest, state.total * decay + mass)
