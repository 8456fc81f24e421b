"""Split-KV's second stage, where some rows have parts from cascades too."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from pagedkv.attention.kernels.merge import add_parts, finish, no_parts
from pagedkv.attention.kernels.reduce import boundary_team, load_sinks, reduce_row
from pagedkv.attention.kernels.results import store_result
from pagedkv.attention.kernels.schedule import NONE, RECORD_SIZE, load_merge
from pagedkv.attention.kernels.softmax import MINUS_INF, State
from pagedkv.attention.kernels.views import Partials, Results
from pagedkv.gpu.pdl import release_successor, wait_for_predecessor


class RowParts(NamedTuple):
    """Two runs of slots: among the cascades' partial results, and among split-KV's."""

    num_shared: Any  # NONE if the row is in no cascade
    first_shared: Any
    num_own: Any
    first_own: Any


@triton.jit(do_not_specialize=["num_boundaries", "per_boundary", "num_rows"])
def reduce_cascaded_kernel(
    shared: Partials,
    own: Partials,
    row_parts: tl.tensor,
    merges: tl.tensor,
    results: Results,
    num_rows: tl.tensor,
    num_boundaries: tl.tensor,
    per_boundary: tl.tensor,
    L: tl.constexpr,
    HEADS: tl.constexpr,
    PARTS: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each program serves some heads of a cascade's row, and a boundary as in `reduce_kernel`.

    Split-KV released this kernel only after the cascades had ended, so their parts are merged while
    it runs, before its keys drive them out of L2.
    """
    PER_ROW: tl.constexpr = (L.num_heads + HEADS - 1) // HEADS
    release_successor(PDL)
    program = tl.program_id(0)
    row, heads = program // PER_ROW, program % PER_ROW * HEADS + tl.arange(0, HEADS)
    parts = _load_row_parts(row_parts, row, row < num_rows)
    # The last record is never a boundary.
    merge = load_merge(merges, tl.minimum(program // per_boundary, num_boundaries))

    if parts.num_shared != NONE:
        state = no_parts(HEADS, L.v_tile)
        state = _add_slots(state, shared, parts.first_shared, parts.num_shared, heads, L, PARTS)
        wait_for_predecessor(PDL)
        state = _add_slots(state, own, parts.first_own, parts.num_own, heads, L, PARTS)
        store_result(results, (0, row, heads), heads < L.num_heads, finish(state), L)
    if (merge.num_parts != NONE) | (program == 0):  # the others make room for the next kernel
        sinks = None if results.sinks is None else load_sinks(results.sinks, L)
        wait_for_predecessor(PDL)
        team = boundary_team(merge, program % per_boundary, per_boundary)
        reduce_row(own, merge, team, Results(results.out, results.lse, sinks), L, 1, TILE)


@triton.jit
def _load_row_parts(records: tl.tensor, row: tl.tensor, valid: tl.tensor) -> RowParts:
    at = records + row * RECORD_SIZE
    return RowParts(
        tl.load(at, mask=valid, other=NONE),
        tl.load(at + 1, mask=valid),
        tl.load(at + 2, mask=valid),
        tl.load(at + 3, mask=valid),
    )


@triton.jit
def _add_slots(
    state: State,
    partials: Partials,
    first_slot: tl.tensor,
    num_parts: tl.tensor,
    heads: tl.tensor,
    L: tl.constexpr,
    PARTS: tl.constexpr,
) -> State:
    for first in range(0, num_parts, PARTS):
        parts = first + tl.arange(0, PARTS)[:, None]
        present = (parts < num_parts) & (heads < L.num_heads)[None, :]  # [parts, heads]
        index = (first_slot + parts).to(tl.int64) * L.num_heads + heads[None, :]
        elements = partials.out + index[:, :, None] * L.v_tile + tl.arange(0, L.v_tile)
        outs = tl.load(elements, mask=present[:, :, None], other=0.0)
        lse = tl.load(partials.lse + index, mask=present, other=MINUS_INF)
        state = add_parts(state, outs, lse)
    return state
