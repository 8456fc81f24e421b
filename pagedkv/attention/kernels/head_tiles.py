"""Which heads and queries a program of split-KV's first stage attends for.

A worker has a program for each head tile: a pack of KV heads, or part of one large group. The head
tiles of a worker run side by side over the same pages, so memory is read in long runs.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from pagedkv.attention.kernels.schedule import NONE, Item, key_range


class Place(NamedTuple):
    worker: Any
    kv_head: Any  # the pack's first
    first_member: Any  # of the group
    pack_bits: Any


class Rows(NamedTuple):
    """What each row of a program's tile stands for."""

    query: Any
    head: Any
    has_head: Any


@triton.jit
def own_place(pack_bits: tl.tensor, L: tl.constexpr, QUERIES: tl.constexpr) -> Place:
    HEADS: tl.constexpr = min(L.group_size, L.rows // QUERIES)  # of one group, in a tile
    TILES_PER_PACK: tl.constexpr = (L.group_size + HEADS - 1) // HEADS
    num_head_tiles = tl.cast(L.num_heads // L.group_size * TILES_PER_PACK, tl.int32) >> pack_bits
    worker, head_tile = tl.program_id(0) // num_head_tiles, tl.program_id(0) % num_head_tiles
    kv_head = head_tile // TILES_PER_PACK << pack_bits
    return Place(worker, kv_head, head_tile % TILES_PER_PACK * HEADS, pack_bits)


@triton.jit
def describe_rows(rows: tl.tensor, place: Place, L: tl.constexpr, QUERIES: tl.constexpr) -> Rows:
    """A pack's KV heads have equal shares of the rows, which run through a group's heads first."""
    HEADS: tl.constexpr = min(L.group_size, L.rows // QUERIES)
    spread = rows << place.pack_bits
    pair = spread % L.rows >> place.pack_bits
    member = place.first_member + pair % HEADS
    head = (place.kv_head + spread // L.rows) * L.group_size + member
    return Rows(pair // HEADS, head, member < L.group_size)


@triton.jit
def own_queries(item: Item, max_queries: tl.tensor, window: tl.tensor) -> tl.tuple:
    """The item, and the range of its queries that this worker attends for.

    A row with more queries than a slot holds, which a hint had ruled out, cannot be split over its
    keys. Its workers share its queries instead, in proportion to their keys.
    """
    row, start, end, slot, link, first_token, num_queries, seq_len = item
    first, last = 0 * row, num_queries
    if num_queries > max_queries:
        first_key, end_key = key_range(seq_len, num_queries, window)
        num_keys = tl.maximum(end_key - first_key, 1)
        first = ((start - first_key).to(tl.int64) * num_queries // num_keys).to(tl.int32)
        if end < end_key:
            last = ((end - first_key).to(tl.int64) * num_queries // num_keys).to(tl.int32)
        start, end, slot = first_key, end_key, tl.cast(NONE, tl.int32)
    return Item(row, start, end, slot, link, first_token, num_queries, seq_len), first, last
