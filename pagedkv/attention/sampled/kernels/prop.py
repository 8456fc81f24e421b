"""`prop`: weigh every key, then draw evenly spaced samples from each head's whole distribution."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from pagedkv.attention.kernels.pdl import release_successor, wait_for_predecessor
from pagedkv.attention.kernels.softmax import LN_2, LOWEST, MINUS_INF, Scaling, normalise
from pagedkv.attention.kernels.views import Keys, Operands, Results, find_keys, load_heads, locate
from pagedkv.attention.sampled.kernels import noise, scores
from pagedkv.attention.sampled.kernels.shares import Lengths, run_of, span_of

CHUNK = tl.constexpr(1024)  # tiles


class Distribution(NamedTuple):
    """The attention of every head, in two levels."""

    masses: Any  # [batch, heads, max_tiles]: each tile's base-2 log-sum-exp
    weights: Any  # [batch, max_tiles, heads, keys] in fp16, relative to the largest of the tile


@triton.jit(
    do_not_specialize=[
        "max_tiles", "table_stride", "batch_size", "capacity", "window", "min_length",
    ],
    do_not_specialize_on_alignment=["tables", "seq_lens"],
)  # fmt: skip
def weigh_kernel(
    qkv: Operands,
    distribution: Distribution,
    max_tiles: tl.tensor,
    scaling: Scaling,
    tables: tl.tensor,
    table_stride: tl.tensor,
    seq_lens: tl.tensor,
    batch_size: tl.tensor,
    capacity: tl.tensor,
    window: tl.tensor,
    min_length: tl.tensor,
    L: tl.constexpr,
    PACK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each worker weighs the keys of its run of tiles."""
    lane = scores.this_lane(L, PACK)
    wait_for_predecessor(PDL)
    release_successor(PDL)
    lengths = Lengths(seq_lens, batch_size, capacity, window, min_length)
    row, start, remaining = run_of(lengths, lane.worker, lane.num_workers, L.keys)
    while remaining > 0:
        span = span_of(lengths, row, L.keys)
        end = tl.minimum(span.num_tiles, start + remaining)
        if end > start:
            queries = scores.load_queries(qkv.q, row, span, lane, scaling, L, PACK)
            source = Keys(qkv.k, qkv.v, tables, table_stride, row, lane.kv_head, None)
            masses = _masses_of(distribution, max_tiles, row, lane.heads, L)
            for index in range(start, end):
                tile = scores.score_tile(queries, source, index, scaling.soft_cap, L, PACK)
                weights = _weights_of(distribution, max_tiles, row, lane.heads, index, L)
                tl.store(weights, tile.weights.to(tl.float16), mask=lane.valid[:, None])
                mass = tile.largest + tl.log2(tl.sum(tile.weights, 1))
                tl.store(masses + index, mass, mask=lane.valid)
        remaining -= end - start
        row, start = row + 1, tl.zeros_like(start)


@triton.jit(
    do_not_specialize=[
        "max_tiles", "table_stride", "batch_size", "capacity", "window", "min_length",
        "seed_stride", "layer", "num_samples",
    ],
    do_not_specialize_on_alignment=["tables", "seq_lens", "seeds"],
)  # fmt: skip
def draw_kernel(
    qkv: Operands,
    results: Results,
    distribution: Distribution,
    max_tiles: tl.tensor,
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
    SAMPLES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is (rows, heads). A sample finds its tile, then its key, and adds that value."""
    row, head = tl.program_id(0), tl.program_id(1)
    release_successor(PDL)
    # The first stage released this kernel only after its own wait, so the inputs are complete.
    span = span_of(Lengths(seq_lens, batch_size, capacity, window, min_length), row, L.keys)
    stream = noise.stream_of(tl.load(seeds + row.to(tl.int64) * seed_stride), layer, span.end - 1)
    offset = noise.offset_of(stream, head, 0)
    wait_for_predecessor(PDL)
    if span.is_sampled:
        running = _masses_of(distribution, max_tiles, row, head, L)
        largest, total = _accumulate(running, span.num_tiles)
        source = Keys(qkv.k, qkv.v, tables, table_stride, row, head // L.group_size, None)
        acc = tl.zeros([L.v_tile], tl.float32)
        for first in range(0, tl.where(span.num_tiles > 0, num_samples, 0), SAMPLES):
            samples = first + tl.arange(0, SAMPLES)
            valid = samples < num_samples
            targets = (samples + 1 - offset) * (total / num_samples)
            tiles, fractions = _find_tiles(running, span.num_tiles, targets)
            weights = tl.load(_weights_of(distribution, max_tiles, row, head, tiles, L))
            keys = span.first + tiles * L.keys + _find_in_tiles(weights, fractions)
            blocks, offsets = find_keys(source, tl.minimum(keys, span.end - 1), valid, L.block_size)
            v_heads = locate(source.v, blocks, offsets, source.head)
            v = load_heads(source.v, v_heads, valid, 0, L.v_tile, L.v_head_dim)
            acc += tl.sum(v.to(tl.float32), 0)

        # A search hides a NaN among the scores, which exact attention would pass on.
        factor = tl.where(total >= 0, scaling.output / num_samples, total)
        if scaling.v_scale is not None:
            factor *= tl.load(scaling.v_scale).to(tl.float32)
        out, dims = results.out, tl.arange(0, L.v_tile)
        elements = locate(out, 0, row, head) + dims.to(tl.int64) * out.dim
        tl.store(elements, (acc * factor).to(out.data.dtype.element_ty), mask=dims < L.v_head_dim)
        if results.lse is not None:
            tl.store(locate(results.lse, 0, row, head), normalise(largest, total)[1] * LN_2)


@triton.jit
def _masses_of(
    distribution: Distribution,
    max_tiles: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    L: tl.constexpr,
) -> tl.tensor:
    return distribution.masses + (row.to(tl.int64) * L.num_heads + head) * max_tiles


@triton.jit
def _weights_of(
    distribution: Distribution,
    max_tiles: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    tile: tl.tensor,
    L: tl.constexpr,
) -> tl.tensor:
    """Pointers [heads, keys] or [tiles, keys], whichever of the two is a vector."""
    index = (row.to(tl.int64) * max_tiles + tile) * L.num_heads + head
    return distribution.weights + index[:, None] * L.keys + tl.arange(0, L.keys)[None, :]


@triton.jit
def _accumulate(masses: tl.tensor, num_tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Turn logs of masses into running sums, in place. Gives the log of their unit, and the sum."""
    largest, total = tl.full([], LOWEST, tl.float32), tl.zeros([], tl.float32)
    for first in range(0, num_tiles, CHUNK):
        tiles = first + tl.arange(0, CHUNK)
        logs = tl.load(masses + tiles, mask=tiles < num_tiles, other=MINUS_INF)
        largest = tl.maximum(largest, tl.max(logs))
    for first in range(0, num_tiles, CHUNK):
        tiles = first + tl.arange(0, CHUNK)
        mass = tl.exp2(tl.load(masses + tiles, mask=tiles < num_tiles, other=MINUS_INF) - largest)
        tl.store(masses + tiles, total + tl.cumsum(mass), mask=tiles < num_tiles)
        total += tl.sum(mass)
    tl.debug_barrier()  # other threads will search what this one stored
    return largest, total


@triton.jit
def _find_tiles(
    running: tl.tensor, num_tiles: tl.tensor, targets: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """By bisection, the first tile whose running sum reaches each target, and how far into it."""
    tiles, count = tl.zeros(targets.shape, tl.int32), num_tiles
    while count > 1:
        half = count // 2
        tiles += tl.where(tl.load(running + tiles + half - 1) < targets, half, 0)
        count -= half
    before = tl.load(running + tiles - 1, mask=tiles > 0, other=0.0)
    mass = tl.load(running + tiles) - before
    return tiles, (targets - before) / tl.where(mass > 0, mass, 1.0)


@triton.jit
def _find_in_tiles(weights: tl.tensor, fractions: tl.tensor) -> tl.tensor:
    """In each of the tiles [samples, keys], the first key at which that part of it is reached."""
    running = tl.cumsum(weights.to(tl.float32), 1)
    targets = tl.minimum(fractions, 1.0) * tl.max(running, 1)
    return tl.sum((running < targets[:, None]).to(tl.int32), 1)
