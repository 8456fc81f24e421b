"""The pass over K that both methods make: a tile's scores for the heads of one program."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from pagedkv.attention.kernels import softmax
from pagedkv.attention.kernels.softmax import MINUS_INF, Queries
from pagedkv.attention.kernels.views import Keys, find_keys, load_heads, locate


class HeadTile(NamedTuple):
    """A worker has a program for each head tile: the queries of a KV head, or a part of them."""

    worker: Any
    num_workers: Any
    kv_head: Any
    heads: Any  # [rows]
    valid: Any  # [rows]


class Tile(NamedTuple):
    scores: Any  # [rows, keys], in base 2
    blocks: Any  # [keys]
    offsets: Any


@triton.jit
def this_head_tile(L: tl.constexpr) -> HeadTile:
    PER_GROUP: tl.constexpr = (L.group_size + L.rows - 1) // L.rows
    TILES: tl.constexpr = L.num_heads // L.group_size * PER_GROUP
    worker = tl.program_id(0) // TILES
    head_tile = tl.program_id(0) - worker * TILES
    kv_head = head_tile // PER_GROUP
    members = (head_tile - kv_head * PER_GROUP) * L.rows + tl.arange(0, L.rows)
    heads = kv_head * L.group_size + members
    return HeadTile(worker, tl.num_programs(0) // TILES, kv_head, heads, members < L.group_size)


@triton.jit
def score_tile(
    queries: Queries, source: Keys, index: tl.tensor, soft_cap: tl.tensor, L: tl.constexpr
) -> Tile:
    """Tile `index` of the keys that the queries see. Those past the end are not read."""
    keys = queries.first + index * L.keys + tl.arange(0, L.keys)
    valid = keys < queries.end
    blocks, offsets = find_keys(source, keys, valid, L.block_size)
    k_heads = locate(source.k, blocks, offsets, source.head)

    k = load_heads(source.k, k_heads, valid, 0, L.main, L.head_dim).to(queries.main.dtype)
    scores = softmax._scores(queries.main, k, None, L)
    if L.rest > 0:
        k_rest = load_heads(source.k, k_heads, valid, L.main, L.rest, L.head_dim)
        scores = softmax._scores(queries.rest, k_rest.to(k.dtype), scores, L)
    if L.transposed:
        scores = scores.T
    scores = softmax.to_base_2(scores, queries.scale[:, None], soft_cap)
    return Tile(tl.where(valid[None, :], scores, MINUS_INF), blocks, offsets)
