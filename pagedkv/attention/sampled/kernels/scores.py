"""The pass over K that both methods make: one tile's scores for the heads of one program.

A program may take PACK neighbouring KV heads, to read memory in longer runs. It then treats them
as one wide key, against queries that are zero outside the part of their own KV head.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from pagedkv.attention.kernels import softmax
from pagedkv.attention.kernels.softmax import MINUS_INF, Queries, Scaling
from pagedkv.attention.kernels.views import Keys, View, find_keys, locate
from pagedkv.attention.sampled.kernels.shares import Span


class Lane(NamedTuple):
    """A worker has a program for each lane: a pack of KV heads, or part of one large group."""

    worker: Any
    num_workers: Any
    kv_head: Any  # the first
    heads: Any  # [rows]
    valid: Any  # [rows]


class Tile(NamedTuple):
    scores: Any  # [rows, keys], in base 2
    blocks: Any  # [keys]
    offsets: Any


@triton.jit
def this_lane(L: tl.constexpr, PACK: tl.constexpr) -> Lane:
    MEMBERS: tl.constexpr = L.group_size * PACK
    LANES_PER_PACK: tl.constexpr = (MEMBERS + L.rows - 1) // L.rows
    LANES: tl.constexpr = L.num_heads // MEMBERS * LANES_PER_PACK
    worker = tl.program_id(0) // LANES
    lane = tl.program_id(0) - worker * LANES
    pack = lane // LANES_PER_PACK
    members = (lane - pack * LANES_PER_PACK) * L.rows + tl.arange(0, L.rows)
    heads = pack * MEMBERS + members
    return Lane(worker, tl.num_programs(0) // LANES, pack * PACK, heads, members < MEMBERS)


@triton.jit
def load_queries(
    q: View,
    row: tl.tensor,
    span: Span,
    lane: Lane,
    scaling: Scaling,
    L: tl.constexpr,
    PACK: tl.constexpr,
) -> Queries:
    bounds = (span.first, span.end)
    own = softmax.load_queries(q, (0, row, lane.heads), lane.valid, bounds, scaling, L)
    main, rest = _widen(own.main, L, PACK), _widen(own.rest, L, PACK)
    return Queries(main, rest, own.scale, span.first, span.end)


@triton.jit
def score_tile(
    queries: Queries,
    source: Keys,
    index: tl.tensor,
    soft_cap: tl.tensor,
    L: tl.constexpr,
    PACK: tl.constexpr,
) -> Tile:
    """Keys past the row's end are not read, and score -inf."""
    keys = queries.first + index * L.keys + tl.arange(0, L.keys)
    valid = keys < queries.end
    blocks, offsets = find_keys(source, keys, valid, L.block_size)
    starts = locate(source.k, blocks, offsets, source.head)

    k = _load_wide(source.k, starts, valid, 0, L.main, L, PACK).to(queries.main.dtype)
    scores = softmax._scores(queries.main, k, None, L)
    if L.rest > 0:
        k_rest = _load_wide(source.k, starts, valid, L.main, L.rest, L, PACK).to(k.dtype)
        scores = softmax._scores(queries.rest, k_rest, scores, L)
    if L.transposed:
        scores = scores.T
    scores = softmax._to_base_2(scores, queries.scale[:, None], soft_cap)
    return Tile(tl.where(valid[None, :], scores, MINUS_INF), blocks, offsets)


@triton.jit
def _widen(q: tl.tensor, L: tl.constexpr, PACK: tl.constexpr) -> tl.tensor:
    """[rows, size] as [rows, PACK * size]."""
    if PACK > 1:
        is_own = (tl.arange(0, L.rows) // L.group_size)[:, None] == tl.arange(0, PACK)[None, :]
        spread = tl.where(is_own[:, :, None], q[:, None, :], 0.0)
        q = tl.reshape(spread, [L.rows, PACK * q.shape[1]])
    return q


@triton.jit
def _load_wide(
    k: View,
    starts: tl.tensor,
    valid: tl.tensor,
    FIRST: tl.constexpr,
    SIZE: tl.constexpr,
    L: tl.constexpr,
    PACK: tl.constexpr,
) -> tl.tensor:
    """[keys, PACK * SIZE]: from element FIRST on of each head, with zeros where there is none."""
    columns = tl.arange(0, PACK * SIZE)[None, :]
    heads, dims = columns // SIZE, columns % SIZE + FIRST
    mask = valid[:, None]
    if L.head_dim < FIRST + SIZE:
        mask = mask & (dims < L.head_dim)
    within = heads.to(tl.int64) * k.head + dims.to(tl.int64) * k.dim
    return tl.load(starts[:, None] + within, mask=mask, other=0.0)
