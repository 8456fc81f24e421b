"""Attend to shared keys once for a whole cascade of rows."""

import triton
import triton.language as tl

from pagedkv.attention.call import Cascades
from pagedkv.attention.kernels import softmax
from pagedkv.attention.kernels.prefixes.find import LEVELS, load_segment
from pagedkv.attention.kernels.schedule import NONE, load_item
from pagedkv.attention.kernels.softmax import Queries, Scaling, State
from pagedkv.attention.kernels.split import store_partial
from pagedkv.attention.kernels.views import Keys, Operands, Partials
from pagedkv.gpu.pdl import release_successor, wait_for_predecessor


@triton.jit(
    do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["tables", "seq_lens"]
)
def cascade_kernel(
    qkv: Operands,
    cascades: Cascades,
    tables: tl.tensor,
    table_stride: tl.tensor,
    seq_lens: tl.tensor,  # None without ALiBi
    scaling: Scaling,
    L: tl.constexpr,
    MEMBERS: tl.constexpr,
    WINDOWED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A worker has a program for each KV head, whose tile holds that head's group of each member.

    A program with no item leaves without waiting for the kernel before, so that where nothing is
    shared, split-KV takes the SMs almost as early as it would without this kernel.
    """
    KV_HEADS: tl.constexpr = L.num_heads // L.group_size
    release_successor(PDL)
    worker, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    item = load_item(cascades.items, worker)
    if item.row == NONE:
        if tl.program_id(0) == tl.num_programs(0) - 1:
            wait_for_predecessor(PDL)  # or this kernel could end before the one before it
        return

    member = tl.arange(0, L.rows) // L.group_size
    head = kv_head * L.group_size + tl.arange(0, L.rows) % L.group_size
    partials = Partials(cascades.partial_out, cascades.partial_lse)
    while item.row != NONE:
        following = load_item(cascades.items, item.link)  # early, to hide its latency
        valid = member < item.num_queries
        segments = tl.load(
            cascades.members + item.first_token * MEMBERS + member, mask=valid, other=0
        )
        wait_for_predecessor(PDL)
        slots = tl.load(cascades.first_slots + segments, mask=valid, other=0) + item.slot
        first = load_segment(cascades.segments, segments, valid).start
        bounds = (first if WINDOWED else tl.zeros_like(member), tl.zeros_like(member) + item.end)
        rows = segments // LEVELS
        queries = softmax.load_queries(qkv.q, (0, rows, head), valid, bounds, scaling, L)
        if L.alibi:
            positions = tl.load(seq_lens + rows, mask=valid, other=0).to(tl.int32) - 1
            queries = softmax.add_alibi(queries, scaling, (rows, head), valid, positions)
        source = Keys(qkv.k, qkv.v, tables, table_stride, item.row, kv_head, None)

        state = _attend(queries, source, item.start, item.end, scaling.soft_cap, L, WINDOWED)
        result = softmax.finish(state, scaling, L)
        store_partial(partials, slots.to(tl.int64) * L.num_heads + head, valid, result, L)
        item = following


@triton.jit
def _attend(
    queries: Queries,
    source: Keys,
    start: tl.tensor,
    end: tl.tensor,
    soft_cap: tl.tensor,
    L: tl.constexpr,
    WINDOWED: tl.constexpr,
) -> State:
    """Without a window all members see the same keys, so only a last, short tile needs a mask."""
    state, edge = softmax.empty_state(L), start
    if not WINDOWED:
        edge += (end - start) // L.keys * L.keys
        state = softmax.attend(state, queries, source, start, edge, soft_cap, L, MASKED=False)
    if edge < end:
        state = softmax.attend(state, queries, source, edge, end, soft_cap, L, MASKED=True)
    return state
