"""Merging partial results by their log-sum-exp: split-KV's second stage, and `merge_states`."""

import triton
import triton.language as tl

from pagedkv.attention.kernels.merge import add_parts, finish
from pagedkv.attention.kernels.results import add_sink, clear_padding
from pagedkv.attention.kernels.schedule import NONE, LoneRow, Merge, load_merge, split_lone_row
from pagedkv.attention.kernels.softmax import LN_2, LOG2_E, LOWEST, MINUS_INF, State
from pagedkv.attention.kernels.views import Partials, Results, View, locate
from pagedkv.gpu.pdl import release_successor, wait_for_predecessor


@triton.jit(
    do_not_specialize=[
        "batch_size",
        "num_tokens",
        "max_queries",
        "window",
        "lone_workers",
        "min_keys",
    ],
    do_not_specialize_on_alignment=["query_starts", "seq_lens"],
)
def reduce_kernel(
    partials: Partials,
    merges: tl.tensor,
    results: Results,
    query_starts: tl.tensor,  # this and the next three are None in decode
    batch_size: tl.tensor,
    num_tokens: tl.tensor,
    max_queries: tl.tensor,
    seq_lens: tl.tensor,  # this and the next three are None unless there may be a `LoneRow`
    window: tl.tensor,
    lone_workers: tl.tensor,
    min_keys: tl.tensor,
    L: tl.constexpr,
    QUERIES: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is (boundaries, programs for each), so a row of more parts gets more programs."""
    release_successor(PDL)
    # The first stage released this kernel only after its own wait, so the schedule is complete.
    merge = load_merge(merges, tl.program_id(0))
    if seq_lens is not None:  # noqa: SIM102 (the first is decided when compiling)
        if lone_workers > 0:
            lone = LoneRow(seq_lens, query_starts, window, lone_workers, min_keys)
            _, merge = split_lone_row(lone, tl.program_id(0))
    is_split = True
    if query_starts is not None:  # the wait for the first stage hides this
        place = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
        everyone = place, tl.num_programs(0) * tl.num_programs(1)
        clear_padding(results, (query_starts, batch_size, num_tokens), everyone, L, 4)
        is_split = merge.num_queries <= max_queries
    if results.sinks is not None:  # the wait hides this too
        results = Results(results.out, results.lse, load_sinks(results.sinks, L))
    wait_for_predecessor(PDL)
    if is_split:
        team = boundary_team(merge, tl.program_id(1), tl.num_programs(1))
        reduce_row(partials, merge, team, results, L, QUERIES, TILE)


@triton.jit
def load_sinks(sinks: tl.tuple, L: tl.constexpr) -> tl.tuple:
    """All heads' sinks, which `reduce_row` takes in place of their pointer."""
    heads = tl.arange(0, triton.next_power_of_2(L.num_heads))
    return (tl.load(sinks[0] + heads, mask=heads < L.num_heads, volatile=True),)


@triton.jit
def boundary_team(
    merge: Merge, index: tl.tensor, per_boundary: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The place of a boundary's `index`-th program among all of its row's; their number."""
    return merge.rank * per_boundary + index, (merge.num_parts - 1) * per_boundary


@triton.jit
def reduce_row(
    partials: Partials,
    merge: Merge,
    team: tl.tuple,
    results: Results,
    L: tl.constexpr,
    QUERIES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Few parts take wide tiles and many take tall ones, which keeps every program equally busy."""
    if merge.num_parts > 64:
        _reduce_tiles(partials, merge, team, results, L, QUERIES, TILE, 128)
    elif merge.num_parts > 32:
        _reduce_tiles(partials, merge, team, results, L, QUERIES, TILE, 64)
    elif merge.num_parts > 16:
        _reduce_tiles(partials, merge, team, results, L, QUERIES, TILE, 32)
    elif merge.num_parts > 4:
        _reduce_tiles(partials, merge, team, results, L, QUERIES, TILE, 16)
    elif merge.num_parts != NONE:
        _reduce_tiles(partials, merge, team, results, L, QUERIES, TILE, 4)


@triton.jit(do_not_specialize=["part_stride", "head_stride", "num_parts"])
def merge_kernel(
    outs: View,
    lses: tl.tensor,
    part_stride: tl.tensor,
    head_stride: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    num_parts: tl.tensor,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """`outs` is [parts, heads, 1, dim] and `lses` [parts, heads]. The grid is (heads, tiles)."""
    head = tl.program_id(0).to(tl.int64)
    dims = tl.program_id(1) * DIMS + tl.arange(0, DIMS)
    values = outs.data + head * outs.token + dims.to(tl.int64) * outs.dim
    weights = lses + head * head_stride
    merged, merged_lse = _merge(
        (values, outs.outer, dims < HEAD_DIM), (weights, part_stride, LOG2_E), num_parts, 4
    )
    tl.store(out + head * HEAD_DIM + dims, merged.to(out.dtype.element_ty), mask=dims < HEAD_DIM)
    tl.store(lse + head, merged_lse * LN_2)


@triton.jit
def _reduce_tiles(
    partials: Partials,
    merge: Merge,
    team: tl.tuple,
    results: Results,
    L: tl.constexpr,
    QUERIES: tl.constexpr,
    TILE: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    out, lse = results.out, results.lse
    DIMS: tl.constexpr = min(TILE // PARTS, L.v_tile)
    TILES_PER_HEAD: tl.constexpr = L.v_tile // DIMS
    SLOT: tl.constexpr = QUERIES * L.num_heads
    num_tiles = merge.num_queries * L.num_heads * TILES_PER_HEAD
    for tile in range(team[0], num_tiles, team[1]):
        pair = tile // TILES_PER_HEAD  # query * num_heads + head
        dims = (tile - pair * TILES_PER_HEAD) * DIMS + tl.arange(0, DIMS)
        index = merge.first_slot.to(tl.int64) * SLOT + pair
        values = (partials.out + index * L.v_tile + dims, SLOT * L.v_tile, dims < L.v_tile)
        token, head = merge.first_token + pair // L.num_heads, pair % L.num_heads
        if results.sinks is not None:
            sinks = results.sinks[0]
            sink = tl.sum(tl.where(tl.arange(0, sinks.shape[0]) == head, sinks.to(tl.float32), 0.0))
        merged, merged_lse = _merge(values, (partials.lse + index, SLOT, 1), merge.num_parts, PARTS)
        if results.sinks is not None:
            share, merged_lse = add_sink(merged_lse, sink)
            merged *= share
        elements = locate(out, 0, token, head) + dims.to(tl.int64) * out.dim
        tl.store(elements, merged.to(out.data.dtype.element_ty), mask=dims < L.v_head_dim)
        if lse is not None:
            tl.store(locate(lse, 0, token, head), merged_lse * LN_2)


@triton.jit
def _merge(
    values: tl.tuple,
    weights: tl.tuple,
    num_parts: tl.tensor,
    PARTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Merge some elements of one head, giving them and a base-2 log-sum-exp.

    `values` is the first part's elements, the stride between parts, and which elements exist.
    `weights` is its log-sum-exp, the stride between parts, and the factor to base 2.
    """
    elements, stride, valid = values
    first_lse, lse_stride, to_base_2 = weights
    zero = tl.zeros([], tl.float32)
    state = State(tl.zeros(elements.shape, tl.float32), tl.full([], LOWEST, tl.float32), zero)
    for first in range(0, num_parts, PARTS):
        parts = first + tl.arange(0, PARTS)
        present = parts < num_parts
        parts = parts.to(tl.int64)
        lse = tl.load(first_lse + parts * lse_stride, mask=present, other=MINUS_INF) * to_base_2
        mask = present[:, None] & valid[None, :]
        part = tl.load(elements[None, :] + parts[:, None] * stride, mask=mask, other=0.0)
        part = tl.where(lse[:, None] == MINUS_INF, 0.0, part.to(tl.float32))
        state = add_parts(state, part, lse)
    return finish(state)
