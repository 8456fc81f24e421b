"""Split-KV, first stage: each worker attends to its chain of key ranges."""

import triton
import triton.language as tl

from pagedkv.attention.kernels import softmax
from pagedkv.attention.kernels.prefetch import prefetch_first_item
from pagedkv.attention.kernels.results import store_result
from pagedkv.attention.kernels.schedule import NONE, load_item
from pagedkv.attention.kernels.softmax import Scaling
from pagedkv.attention.kernels.views import Keys, Operands, Partials, Results
from pagedkv.gpu.pdl import release_successor, wait_for_predecessor


@triton.jit(
    do_not_specialize=[
        "table_stride",
        "window",
        "reach",
        "pack_bits",
        "num_rows",
        "capacity",
        "num_blocks",
    ],
    do_not_specialize_on_alignment=["tables"],
)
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
    num_rows: tl.tensor,
    capacity: tl.tensor,
    num_blocks: tl.tensor,
    L: tl.constexpr,
    QUERIES: tl.constexpr,
    PREFETCH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A worker has a program for each head tile: a pack of KV heads, or part of one large group.

    The head tiles of a worker run side by side over the same pages, so memory is read in long runs.
    """
    HEADS: tl.constexpr = L.rows // QUERIES
    TILES_PER_PACK: tl.constexpr = (L.group_size + HEADS - 1) // HEADS
    bits = tl.zeros([], tl.int32) if pack_bits is None else pack_bits
    num_head_tiles = tl.full([], L.num_heads // L.group_size * TILES_PER_PACK, tl.int32) >> bits
    worker, head_tile = tl.program_id(0) // num_head_tiles, tl.program_id(0) % num_head_tiles
    kv_head = head_tile // TILES_PER_PACK << bits
    query = tl.arange(0, L.rows) // HEADS
    member = head_tile % TILES_PER_PACK * HEADS + tl.arange(0, L.rows) % HEADS
    head = kv_head * L.group_size + member

    if PDL and PREFETCH > 0:
        pages = Keys(qkv.k, qkv.v, tables, table_stride, 0, kv_head, pack_bits)
        prefetch_first_item(items, worker, pages, (num_rows, capacity, num_blocks), L, PREFETCH)
    wait_for_predecessor(PDL)
    release_successor(PDL)
    item = load_item(items, worker)
    while item.row != NONE:
        following = load_item(items, item.link)  # early, to hide its latency
        token = item.first_token + query
        valid = (member >> bits < L.group_size) & (query < item.num_queries)
        positions = item.seq_len - item.num_queries + query
        bounds = softmax.visible_keys(positions, item.seq_len, window, reach)
        queries = softmax.load_queries(qkv.q, (0, token, head), valid, bounds, scaling, L)
        if L.alibi:
            queries = softmax.add_alibi(queries, scaling, (item.row, head), valid, positions)
        source = Keys(qkv.k, qkv.v, tables, table_stride, item.row, kv_head, pack_bits)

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
        item = following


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
