"""Attend to shared keys once for a whole stack of rows, and merge that with each row's own."""

import triton
import triton.language as tl

from pagedkv.attention.call import Stacks
from pagedkv.attention.kernels import softmax
from pagedkv.attention.kernels.pdl import release_successor, wait_for_predecessor
from pagedkv.attention.kernels.prefetch import prefetch_first_item
from pagedkv.attention.kernels.reduce import cut_team, reduce_row
from pagedkv.attention.kernels.schedule import NONE, Item, load_item, load_merge
from pagedkv.attention.kernels.softmax import Scaling
from pagedkv.attention.kernels.split import store_partial
from pagedkv.attention.kernels.views import Keys, Operands, Partials, Results, View
from pagedkv.attention.sharing.find import LEVELS, load_claim


@triton.jit(
    do_not_specialize=["table_stride", "num_rows", "capacity", "num_blocks"],
    do_not_specialize_on_alignment=["tables"],
)
def stack_kernel(
    qkv: Operands,
    partials: Partials,
    stacks: Stacks,
    tables: tl.tensor,
    table_stride: tl.tensor,
    scaling: Scaling,
    num_rows: tl.tensor,
    capacity: tl.tensor,
    num_blocks: tl.tensor,
    WIDE: tl.constexpr,
    NARROW: tl.constexpr,
    STACK: tl.constexpr,
    WINDOWED: tl.constexpr,
    PREFETCH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A worker has a program for each KV head. Small stacks take the NARROW layout, if any.

    A program with no item leaves without waiting for the kernel before, so that where nothing is
    shared, split-KV takes the SMs as early as it would without this kernel.
    """
    KV_HEADS: tl.constexpr = WIDE.num_heads // WIDE.group_size
    worker, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    release_successor(PDL)
    if PDL and PREFETCH > 0:
        pages = Keys(qkv.k, qkv.v, tables, table_stride, 0, kv_head, None)
        limits = (num_rows, capacity, num_blocks)
        prefetch_first_item(stacks.items, worker, pages, limits, WIDE, PREFETCH)
    item = load_item(stacks.items, worker)
    while item.row != NONE:
        source = Keys(qkv.k, qkv.v, tables, table_stride, item.row, kv_head, None)
        if NARROW is None:
            _attend(qkv.q, source, partials, stacks, item, scaling, WIDE, STACK, WINDOWED, PDL)
        elif item.num_queries * NARROW.group_size <= NARROW.rows:
            _attend(qkv.q, source, partials, stacks, item, scaling, NARROW, STACK, WINDOWED, PDL)
        else:
            _attend(qkv.q, source, partials, stacks, item, scaling, WIDE, STACK, WINDOWED, PDL)
        item = load_item(stacks.items, item.link)
    if tl.program_id(0) == 0:
        wait_for_predecessor(PDL)  # or this kernel could end before the one before it


@triton.jit(do_not_specialize=["num_cuts", "per_cut", "num_rows", "per_row"])
def reduce_stacked_kernel(
    partials: Partials,
    cuts: tl.tensor,
    row_merges: tl.tensor,
    results: Results,
    num_cuts: tl.tensor,
    per_cut: tl.tensor,
    num_rows: tl.tensor,
    per_row: tl.tensor,
    L: tl.constexpr,
    CUT_TILE: tl.constexpr,
    ROW_TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each program serves a cut as in `reduce_kernel`, and then a row that is in a stack."""
    release_successor(PDL)
    program = tl.program_id(0)
    cut = load_merge(cuts, tl.minimum(program // per_cut, num_cuts))
    row = load_merge(row_merges, tl.minimum(program // per_row, num_rows - 1))
    has_cut = (program < num_cuts * per_cut) & (cut.num_parts != NONE)
    has_row = (program < num_rows * per_row) & (row.num_parts != NONE)
    if has_cut | has_row | (program == 0):  # the others make room for the next kernel
        wait_for_predecessor(PDL)
    if has_cut:
        team = cut_team(cut, program % per_cut, per_cut)
        reduce_row(partials, cut, team, results, L, 1, CUT_TILE)
    if has_row:
        reduce_row(partials, row, (program % per_row, per_row), results, L, 1, ROW_TILE)


@triton.jit
def _attend(
    q: View,
    source: Keys,
    partials: Partials,
    stacks: Stacks,
    item: Item,
    scaling: Scaling,
    L: tl.constexpr,
    STACK: tl.constexpr,
    WINDOWED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A tile's rows run through the heads of a GQA group first, then through the members."""
    pairs = tl.arange(0, L.rows)
    member, head = pairs // L.group_size, source.head * L.group_size + pairs % L.group_size
    valid = member < item.num_queries
    claims = tl.load(stacks.members + item.first_token * STACK + member, mask=valid, other=0)
    wait_for_predecessor(PDL)
    slots = tl.load(stacks.first_slots + claims, mask=valid, other=0) + item.slot
    first = load_claim(stacks.claims, claims, valid).start if WINDOWED else tl.zeros_like(pairs)
    bounds = (first, tl.zeros_like(pairs) + item.end)
    queries = softmax.load_queries(q, (0, claims // LEVELS, head), valid, bounds, scaling, L)

    state, edge, soft_cap = softmax.empty_state(L), item.start, scaling.soft_cap
    if not WINDOWED:
        edge += (item.end - item.start) // L.keys * L.keys
        state = softmax.attend(state, queries, source, item.start, edge, soft_cap, L, MASKED=False)
    state = softmax.attend(state, queries, source, edge, item.end, soft_cap, L, MASKED=True)
    result = softmax.finish(state, scaling, L)
    store_partial(partials, slots.to(tl.int64) * L.num_heads + head, valid, result, L)
