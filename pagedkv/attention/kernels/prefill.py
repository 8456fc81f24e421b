"""The portable prefill kernel, for ragged paged batches and for dense ones."""

import triton
import triton.language as tl

from pagedkv.attention.kernels import softmax
from pagedkv.attention.kernels.results import clear_padding, store_result
from pagedkv.attention.kernels.softmax import Queries, Scaling, State
from pagedkv.attention.kernels.views import Keys, Operands, Results, View
from pagedkv.attention.kernels.whole_tiles import attend_whole_tiles, is_in_range
from pagedkv.gpu.pdl import release_successor, wait_for_predecessor

SEARCH_CHUNK = tl.constexpr(256)


@triton.jit(
    do_not_specialize=["table_stride", "window", "reach", "batch_size", "min_queries"],
    do_not_specialize_on_alignment=["tables", "seq_lens", "query_starts"],
)
def ragged_kernel(
    qkv: Operands,
    results: Results,
    tables: tl.tensor,
    table_stride: tl.tensor,
    seq_lens: tl.tensor,
    query_starts: tl.tensor,
    batch_size: tl.tensor,
    min_queries: tl.tensor,
    scaling: Scaling,
    window: tl.tensor,
    reach: tl.tensor,
    L: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program for each KV head and tile, in rows of at least `min_queries` queries.

    The host does not know the rows' sizes, so each row is allowed one more tile than its whole
    ones. A program finds its row from `query_starts`, and ends at once if it has no work.
    """
    wait_for_predecessor(PDL)
    release_successor(PDL)
    kv_head, tile = _own_tile(L)
    row = -1
    for first in range(0, batch_size, SEARCH_CHUNK):
        rows = first + tl.arange(0, SEARCH_CHUNK)
        starts = tl.load(query_starts + rows, mask=rows < batch_size, other=0)
        row += tl.sum(((_first_tile(starts, rows, L) <= tile) & (rows < batch_size)).to(tl.int32))
    row = tl.maximum(row, 0)
    first_token = tl.load(query_starts + row).to(tl.int32)
    num_queries = tl.load(query_starts + row + 1).to(tl.int32) - first_token
    seq_len = tl.load(seq_lens + row).to(tl.int32)
    tile -= _first_tile(first_token, row, L)
    if (num_queries >= min_queries) & (tile >= 0) & (tile * L.rows < num_queries * L.group_size):
        source = Keys(qkv.k, qkv.v, tables, table_stride, row, kv_head, None)
        span = (0, first_token, num_queries, seq_len, seq_len - num_queries)
        _attend_tile(qkv.q, source, results, span, tile, scaling, window, reach, L)


@triton.jit(do_not_specialize=["num_queries", "seq_len", "query_offset", "window", "reach"])
def dense_kernel(
    qkv: Operands,
    results: Results,
    num_queries: tl.tensor,
    seq_len: tl.tensor,
    query_offset: tl.tensor,
    scaling: Scaling,
    window: tl.tensor,
    reach: tl.tensor,
    L: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program for each KV head and tile, in rows that all have the same size."""
    wait_for_predecessor(PDL)
    release_successor(PDL)
    kv_head, tile = _own_tile(L)
    tiles_per_row = tl.cdiv(num_queries * L.group_size, L.rows)
    row = tile // tiles_per_row
    source = Keys(qkv.k, qkv.v, None, 0, row, kv_head, None)
    span = (row, 0, num_queries, seq_len, query_offset)
    _attend_tile(qkv.q, source, results, span, tile % tiles_per_row, scaling, window, reach, L)


@triton.jit(
    do_not_specialize=["batch_size", "num_tokens"], do_not_specialize_on_alignment=["query_starts"]
)
def padding_kernel(
    results: Results,
    query_starts: tl.tensor,
    batch_size: tl.tensor,
    num_tokens: tl.tensor,
    L: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    release_successor(PDL)
    team = tl.program_id(0), tl.num_programs(0)
    clear_padding(results, (query_starts, batch_size, num_tokens), team, L, L.rows)


@triton.jit
def _own_tile(L: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Last tiles first: under a causal mask they are the longest, and should not be left over."""
    KV_HEADS: tl.constexpr = L.num_heads // L.group_size
    index = tl.num_programs(0) - 1 - tl.program_id(0)
    return index % KV_HEADS, index // KV_HEADS


@triton.jit
def _first_tile(first_token: tl.tensor, row: tl.tensor, L: tl.constexpr) -> tl.tensor:
    return (first_token.to(tl.int64) * L.group_size // L.rows).to(tl.int32) + row


@triton.jit
def _attend_tile(
    q: View,
    source: Keys,
    results: Results,
    span: tl.tuple,
    tile: tl.tensor,
    scaling: Scaling,
    window: tl.tensor,
    reach: tl.tensor,
    L: tl.constexpr,
) -> None:
    """A tile's rows run through the heads of a GQA group first, then through the queries."""
    outer, first_token, num_queries, seq_len, first_position = span
    pairs = tile * L.rows + tl.arange(0, L.rows)
    valid = pairs < num_queries * L.group_size
    query = tl.minimum(pairs // L.group_size, num_queries - 1)
    token, head = first_token + query, source.head * L.group_size + pairs % L.group_size
    positions = first_position + query
    bounds = softmax.visible_keys(positions, seq_len, window, reach)
    queries = softmax.load_queries(q, (outer, token, head), valid, bounds, scaling, L)
    if L.alibi:
        queries = softmax.add_alibi(queries, scaling, (source.row, head), valid, positions)
    state = _attend_visible(queries, source, seq_len, scaling.soft_cap, L, window is not None)
    result = softmax.finish(state, scaling, L)
    store_result(results, (outer, token, head), valid, result, L)


@triton.jit
def _attend_visible(
    queries: Queries,
    source: Keys,
    seq_len: tl.tensor,
    soft_cap: tl.tensor,
    L: tl.constexpr,
    WINDOWED: tl.constexpr,
) -> State:
    """First the whole tiles, then the keys that are left at the row's end and a window's start."""
    end = tl.maximum(tl.max(queries.end), 0)
    first_tile = tl.cdiv(tl.max(queries.first), L.keys) if WINDOWED else 0
    end_tile = tl.maximum(tl.minimum(tl.cdiv(end, L.keys), seq_len // L.keys), first_tile)
    state = attend_whole_tiles(queries, source, first_tile, end_tile, soft_cap, L)
    if not is_in_range(state):
        state, end_tile = softmax.empty_state(L), first_tile
    if end_tile * L.keys < end:
        state = softmax.attend(state, queries, source, end_tile * L.keys, end, soft_cap, L, True)
    if WINDOWED:
        first, stop = tl.min(queries.first), tl.minimum(first_tile * L.keys, end)
        state = softmax.attend(state, queries, source, first, stop, soft_cap, L, MASKED=True)
    return state
