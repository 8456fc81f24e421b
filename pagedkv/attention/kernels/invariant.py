"""The portable kernel for `batch_invariant`. Decode and prefill run the same machine code.

A query's position decides all: tiles of keys lie at multiples of their size, and so do tiles of
(query, head) pairs. A tile of keys that a query does not see leaves its state as it was.
"""

import triton
import triton.language as tl

from pagedkv.attention.kernels import softmax
from pagedkv.attention.kernels.results import store_result
from pagedkv.attention.kernels.softmax import Scaling
from pagedkv.attention.kernels.views import Keys, Operands, Results
from pagedkv.gpu.pdl import release_successor, wait_for_predecessor

SEARCH_CHUNK = tl.constexpr(256)
SPARE_TILES = tl.constexpr(2)  # of each ragged row, since it may begin and end inside one


@triton.jit(
    do_not_specialize=[
        *("table_stride", "window", "reach", "batch_size", "tiles_per_row"),
        *("num_queries", "seq_len", "query_offset"),
    ],
    do_not_specialize_on_alignment=["tables", "seq_lens", "query_starts"],
)
def invariant_kernel(
    qkv: Operands,
    results: Results,
    tables: tl.tensor,
    table_stride: tl.tensor,
    seq_lens: tl.tensor,  # this and the next are None in a dense call
    query_starts: tl.tensor,  # not read in decode
    batch_size: tl.tensor,
    tiles_per_row: tl.tensor,  # 0 if the rows are ragged
    num_queries: tl.tensor,  # of each row, unless they are
    seq_len: tl.tensor,  # this and the next count only in a dense call
    query_offset: tl.tensor,
    scaling: Scaling,
    window: tl.tensor,
    reach: tl.tensor,
    L: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program for each KV head and tile. The last tiles, which are the longest, go first."""
    wait_for_predecessor(PDL)
    release_successor(PDL)
    KV_HEADS: tl.constexpr = L.num_heads // L.group_size
    index = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head, tile = index % KV_HEADS, index // KV_HEADS
    if seq_lens is None:
        row, tile = tile // tiles_per_row, tile % tiles_per_row
        outer, first_token = row, 0
    else:
        if tiles_per_row > 0:
            row, tile = tile // tiles_per_row, tile % tiles_per_row
            first_token = row
        else:
            row = _find_row(query_starts, batch_size, tile, L)
            first_token = tl.load(query_starts + row).to(tl.int32)
            num_queries = tl.load(query_starts + row + 1).to(tl.int32) - first_token
            tile -= _first_tile(first_token, row, L)
        outer, seq_len = 0, tl.load(seq_lens + row).to(tl.int32)
        query_offset = seq_len - num_queries

    num_pairs = num_queries * L.group_size
    first_pair = tile * L.rows - ((query_offset & L.rows - 1) * L.group_size & L.rows - 1)
    if (num_pairs > 0) & (tile >= 0) & (first_pair < num_pairs):
        pairs = first_pair + tl.arange(0, L.rows)
        valid = (pairs >= 0) & (pairs < num_pairs)
        pairs = tl.minimum(tl.maximum(pairs, 0), num_pairs - 1)
        query, head = pairs // L.group_size, kv_head * L.group_size + pairs % L.group_size
        where, positions = (outer, first_token + query, head), query_offset + query
        bounds = softmax.visible_keys(positions, seq_len, window, reach)
        queries = softmax.load_queries(qkv.q, where, valid, bounds, scaling, L)
        if L.alibi:
            queries = softmax.add_alibi(queries, scaling, (row, head), valid, positions)

        source = Keys(qkv.k, qkv.v, tables, table_stride, row, kv_head, None)
        first, end = tl.min(queries.first), tl.maximum(tl.max(queries.end), 0)
        state, start = softmax.empty_state(L), first & -L.keys
        state = softmax.attend(state, queries, source, start, end, scaling.soft_cap, L, True, first)
        store_result(results, where, valid, softmax.finish(state, scaling, L), L)


@triton.jit
def _find_row(
    query_starts: tl.tensor, batch_size: tl.tensor, tile: tl.tensor, L: tl.constexpr
) -> tl.tensor:
    count = 0
    for first in range(0, batch_size, SEARCH_CHUNK):
        rows = first + tl.arange(0, SEARCH_CHUNK)
        starts = tl.load(query_starts + rows, mask=rows < batch_size, other=0)
        count += tl.sum(((_first_tile(starts, rows, L) <= tile) & (rows < batch_size)).to(tl.int32))
    return tl.maximum(count - 1, 0)


@triton.jit
def _first_tile(first_token: tl.tensor, row: tl.tensor, L: tl.constexpr) -> tl.tensor:
    return (first_token.to(tl.int64) * L.group_size // L.rows).to(tl.int32) + SPARE_TILES * row
