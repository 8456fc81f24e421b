"""Split-KV, first stage: each worker attends to its chain of key ranges."""

import triton
import triton.language as tl

from pagedkv.attention.kernels import softmax
from pagedkv.attention.kernels.head_tiles import Rows, describe_rows, own_place, own_queries
from pagedkv.attention.kernels.prefetch import peek_item, prefetch_keys
from pagedkv.attention.kernels.results import store_result
from pagedkv.attention.kernels.schedule import NONE, Item, load_item
from pagedkv.attention.kernels.softmax import Scaling
from pagedkv.attention.kernels.views import Keys, Operands, Partials, Results, View
from pagedkv.gpu.pdl import release_successor, wait_for_predecessor

RUNTIME_SIZES = [
    *("table_stride", "window", "reach", "pack_bits", "max_queries"),
    *("num_rows", "capacity", "num_blocks"),
]


@triton.jit(do_not_specialize=RUNTIME_SIZES, do_not_specialize_on_alignment=["tables"])
def split_kernel(
    qkv: Operands,
    results: Results,
    partials: Partials,
    items: tl.tensor,
    tables: tl.tensor,
    table_stride: tl.tensor,
    scaling: Scaling,
    window: tl.tensor,
    reach: tl.tensor,
    pack_bits: tl.tensor,
    max_queries: tl.tensor,  # that fit a tile beside this pack: at most QUERIES, as a slot holds
    num_rows: tl.tensor,
    capacity: tl.tensor,
    num_blocks: tl.tensor,
    L: tl.constexpr,
    QUERIES: tl.constexpr,
    PREFETCH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    place = own_place(0 if pack_bits is None else pack_bits, L, QUERIES)
    rows = describe_rows(tl.arange(0, L.rows), place, L, QUERIES)
    outputs, options = (results, partials), (scaling, window, reach)

    if PDL and PREFETCH > 0:
        pages = Keys(qkv.k, qkv.v, tables, table_stride, 0, place.kv_head, pack_bits)
        limits = num_rows, capacity, num_blocks
        prefetch_keys(peek_item(items, place.worker), pages, limits, tl.arange(0, PREFETCH), L)
    wait_for_predecessor(PDL)
    release_successor(PDL)
    item = load_item(items, place.worker)
    while item.row != NONE:
        following = load_item(items, item.link)  # early, to hide its latency
        source = Keys(qkv.k, qkv.v, tables, table_stride, item.row, place.kv_head, pack_bits)
        if max_queries is None:
            _attend(qkv.q, source, item, rows, (0, 1), outputs, options, L, QUERIES)
        else:
            item, first, last = own_queries(item, max_queries, window)
            for query in range(first, last, max_queries):
                span = query, tl.minimum(last - query, max_queries)
                _attend(qkv.q, source, item, rows, span, outputs, options, L, QUERIES)
        item = following


@triton.jit
def _attend(
    q: View,
    source: Keys,
    item: Item,
    rows: Rows,
    span: tl.tuple,
    outputs: tl.tuple,
    options: tl.tuple,
    L: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    """Attend to the item's keys for `span`, a first query and a count, and store the result."""
    results, partials = outputs
    scaling, window, reach = options
    query, head = span[0] + rows.query, rows.head
    token, valid = item.first_token + query, rows.has_head & (rows.query < span[1])
    positions = item.seq_len - item.num_queries + query
    bounds = softmax.visible_keys(positions, item.seq_len, window, reach)
    queries = softmax.load_queries(q, (0, token, head), valid, bounds, scaling, L)
    if L.alibi:
        queries = softmax.add_alibi(queries, scaling, (item.row, head), valid, positions)

    state = softmax.empty_state(L)
    state = softmax.attend(
        state, queries, source, item.start, item.end, scaling.soft_cap, L, MASKED=True
    )
    result = softmax.finish(state, scaling, L)
    if item.slot == NONE:
        store_result(results, (0, token, head), valid, result, L)
    else:
        index = (item.slot.to(tl.int64) * QUERIES + query) * L.num_heads + head
        store_partial(partials, index, valid, result, L)


@triton.jit
def store_partial(
    partials: Partials,
    index: tl.tensor,
    valid: tl.tensor,
    result: tl.tuple,
    L: tl.constexpr,
) -> None:
    dims = tl.arange(0, L.v_tile)[None, :]
    tl.store(partials.out + index[:, None] * L.v_tile + dims, result[0], mask=valid[:, None])
    tl.store(partials.lse + index, result[1], mask=valid)
