"""`prop`: weigh every key, then draw evenly spaced samples from each head's whole distribution.

The distribution is kept in two levels, so that a sample reads little of it: the mass of each strip
of a few keys, and the keys' weights within their strip.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from pagedkv.attention.kernels import softmax
from pagedkv.attention.kernels.sampled import noise, scores
from pagedkv.attention.kernels.sampled.shares import Lengths, run_of, span_of
from pagedkv.attention.kernels.softmax import LN_2, LOWEST, MINUS_INF, Scaling, normalise
from pagedkv.attention.kernels.views import Keys, Operands, Results, find_keys, load_heads, locate
from pagedkv.gpu.pdl import release_successor, wait_for_predecessor

STRIP = tl.constexpr(16)  # keys; one warp's part of a product, so it reduces without a barrier
CHUNK = tl.constexpr(1024)  # strips


class Distribution(NamedTuple):
    masses: Any  # [batch, heads, max_strips]: each strip's base-2 log-sum-exp
    weights: Any  # [batch, heads, max_strips, STRIP] in fp16; a strip's largest is 1


@triton.jit(
    do_not_specialize=[
        "max_strips", "table_stride", "batch_size", "capacity", "window", "min_length",
    ],
    do_not_specialize_on_alignment=["tables", "seq_lens"],
)  # fmt: skip
def weigh_kernel(
    qkv: Operands,
    distribution: Distribution,
    max_strips: tl.tensor,
    scaling: Scaling,
    tables: tl.tensor,
    table_stride: tl.tensor,
    seq_lens: tl.tensor,
    batch_size: tl.tensor,
    capacity: tl.tensor,
    window: tl.tensor,
    min_length: tl.tensor,
    L: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each worker weighs the keys of its run of tiles."""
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
            first_strips = (row.to(tl.int64) * L.num_heads + head_tile.heads) * max_strips
            for index in range(start, end):
                tile = scores.score_tile(queries, source, index, scaling.soft_cap, L)
                strips = first_strips + index * (L.keys // STRIP)
                _store_strips(distribution, strips, head_tile.valid, tile.scores, L)
        remaining -= end - start
        row, start = row + 1, tl.zeros_like(start)


@triton.jit(
    do_not_specialize=[
        "max_strips", "table_stride", "batch_size", "capacity", "window", "min_length",
        "seed_stride", "layer", "num_samples",
    ],
    do_not_specialize_on_alignment=["tables", "seq_lens", "seeds"],
)  # fmt: skip
def draw_kernel(
    qkv: Operands,
    results: Results,
    distribution: Distribution,
    max_strips: tl.tensor,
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
    """The grid is (rows, heads). A sample finds its strip, then its key, and adds that value."""
    row, head = tl.program_id(0), tl.program_id(1)
    release_successor(PDL)
    # The first stage released this kernel only after its own wait, so the inputs are complete.
    span = span_of(Lengths(seq_lens, batch_size, capacity, window, min_length), row, L.keys)
    stream = noise.stream_of(tl.load(seeds + row.to(tl.int64) * seed_stride), layer, span.end - 1)
    offset = noise.offset_of(stream, head, 0)
    wait_for_predecessor(PDL)
    if span.is_sampled:
        first_strip = (row.to(tl.int64) * L.num_heads + head) * max_strips
        num_strips = tl.cdiv(span.end - span.first, STRIP)
        running = distribution.masses + first_strip
        largest, total = _accumulate(running, num_strips)
        source = Keys(qkv.k, qkv.v, tables, table_stride, row, head // L.group_size, None)
        acc = tl.zeros([L.v_tile], tl.float32)
        for first in range(0, tl.where(num_strips > 0, num_samples, 0), SAMPLES):
            samples = first + tl.arange(0, SAMPLES)
            valid = samples < num_samples
            targets = (samples + 1 - offset) * (total / num_samples)
            strips, fractions = _find_strips(running, num_strips, targets)
            weights = distribution.weights + (first_strip + strips) * STRIP
            weights = tl.load(weights[:, None] + tl.arange(0, STRIP)[None, :])
            keys = span.first + strips * STRIP + _find_in_strips(weights, fractions)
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
def _store_strips(
    distribution: Distribution,
    first_strips: tl.tensor,
    valid: tl.tensor,
    scores: tl.tensor,
    L: tl.constexpr,
) -> None:
    """Of one tile, whose `scores` are [rows, keys]."""
    by_strip = tl.reshape(scores, [L.rows, L.keys // STRIP, STRIP])
    largest = tl.maximum(tl.max(by_strip, 2), LOWEST)
    weights = tl.exp2(by_strip - largest[:, :, None])
    _, masses = normalise(largest, tl.sum(weights, 2))
    strips = first_strips[:, None] + tl.arange(0, L.keys // STRIP)[None, :]
    tl.store(distribution.masses + strips, masses, mask=valid[:, None])
    keys = first_strips[:, None] * STRIP + tl.arange(0, L.keys)[None, :]
    weights = tl.reshape(weights, scores.shape).to(tl.float16)
    tl.store(distribution.weights + keys, weights, mask=valid[:, None])


@triton.jit
def _accumulate(masses: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Turn logs of masses into running sums, in place. Gives the log of their unit, and the sum."""
    logs = tl.full([CHUNK], LOWEST, tl.float32)
    for first in range(0, count, CHUNK):
        strips = first + tl.arange(0, CHUNK)
        logs = tl.maximum(logs, tl.load(masses + strips, mask=strips < count, other=LOWEST))
    largest, total = tl.max(logs), tl.zeros([], tl.float32)
    for first in range(0, count, CHUNK):
        strips = first + tl.arange(0, CHUNK)
        mass = tl.exp2(tl.load(masses + strips, mask=strips < count, other=MINUS_INF) - largest)
        tl.store(masses + strips, total + tl.cumsum(mass), mask=strips < count)
        total += tl.sum(mass)
    tl.debug_barrier()  # other threads will search what this one stored
    return largest, total


@triton.jit
def _find_strips(
    running: tl.tensor, count: tl.tensor, targets: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """By bisection, the first strip whose running sum reaches each target, and how far into it."""
    strips = tl.zeros(targets.shape, tl.int32)
    while count > 1:
        half = count // 2
        strips += tl.where(tl.load(running + strips + half - 1) < targets, half, 0)
        count -= half
    before = tl.load(running + strips - 1, mask=strips > 0, other=0.0)
    mass = tl.load(running + strips) - before
    return strips, (targets - before) / tl.where(mass > 0, mass, 1.0)


@triton.jit
def _find_in_strips(weights: tl.tensor, fractions: tl.tensor) -> tl.tensor:
    """In each strip of [samples, STRIP], the first key at which that part of it is reached."""
    running = tl.cumsum(weights.to(tl.float32), 1)
    targets = tl.minimum(fractions, 1.0) * tl.max(running, 1)
    return tl.sum((running < targets[:, None]).to(tl.int32), 1)
