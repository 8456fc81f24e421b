"""Where results go: straight to the output, or to a slot, from which the parts are then merged."""

from typing import NamedTuple

import triton
import triton.language as tl

from pagedkv.attention.kernels.hopper.plan import (
    MAX_PARTS,
    RECORD,
    Work,
    count_parts,
    describe_item,
    find_record,
    which_part,
)
from pagedkv.attention.kernels.results import add_sink
from pagedkv.attention.kernels.softmax import LN_2, LOG2_E, LOWEST, MINUS_INF
from pagedkv.gpu.pdl import release_successor, wait_for_predecessor

STRIDES = [f"{name}_{axis}_stride" for name in ("out", "lse") for axis in ("row", "token", "head")]
_MERGE_ROWS = tl.constexpr(8)
_MERGE_PARTS = tl.constexpr(4)


class Output(NamedTuple):
    """A tensor [batch, tokens, heads, ...] in global memory."""

    base: tl.tensor  # None if it is not wanted
    row_stride: tl.tensor
    token_stride: tl.tensor
    head_stride: tl.tensor


class Results(NamedTuple):
    out: Output
    lse: Output
    part_outs: tl.tensor  # float32 [slots, rows, padded head size]
    part_lses: tl.tensor  # [slots, rows]
    sinks: tl.tensor | None  # [heads]


@triton.jit
def locate(output: Output, work: Work, rows: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Where some of an item's rows start."""
    return (
        output.base
        + work.row.to(tl.int64) * output.row_stride
        + (work.token + rows // CONFIG.pack).to(tl.int64) * output.token_stride
        + (work.head + rows % CONFIG.pack).to(tl.int64) * output.head_stride
    )


@triton.jit
def count_sinks(
    sinks: tl.tensor, lse: tl.tensor, work: Work, rows: tl.tensor, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The share of the weight that is left to these rows' keys, and their new log-sum-exp."""
    share, lse = add_sink(lse * LOG2_E, tl.load(sinks + work.head + rows % CONFIG.pack))
    return share, lse * LN_2


@triton.jit(do_not_specialize=STRIDES, do_not_specialize_on_alignment=["lse", "sinks"])
def merge_parts(
    plan: tl.tensor,
    part_outs: tl.tensor,
    part_lses: tl.tensor,
    out: tl.tensor,
    out_row_stride: tl.tensor,  # this and the next two count vectors of 8 values
    out_token_stride: tl.tensor,
    out_head_stride: tl.tensor,
    lse: tl.tensor | None,
    lse_row_stride: tl.tensor,
    lse_token_stride: tl.tensor,
    lse_head_stride: tl.tensor,
    sinks: tl.tensor | None,
    CONFIG: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is (slots, programs for each). Those of all a tile's parts share out its rows."""
    release_successor(PDL)
    wait_for_predecessor(PDL)
    slot = tl.program_id(0)
    if slot < count_parts(plan):
        outs = Output(out, 8 * out_row_stride, 8 * out_token_stride, 8 * out_head_stride)
        lses = Output(lse, lse_row_stride, lse_token_stride, lse_head_stride)
        record = find_record(plan, slot, plan + RECORD)
        work = describe_item(plan, slot, record, None, CONFIG)
        part, parts = which_part(slot, record)
        num_rows = work.num_queries * CONFIG.pack
        first = (part * tl.num_programs(1) + tl.program_id(1)) * _MERGE_ROWS
        for start in range(first, num_rows, parts * tl.num_programs(1) * _MERGE_ROWS):
            rows = start + tl.arange(0, _MERGE_ROWS)
            columns = tl.arange(0, CONFIG.v_head_dim)[None, :]
            cells = (slot - part) * CONFIG.rows + rows
            merged, log_sum = _merge(part_outs, part_lses, cells, columns, parts, CONFIG.rows)
            if sinks is not None:
                share, log_sum = count_sinks(sinks, log_sum, work, rows, CONFIG)
                merged *= share[:, None]
            ours = (rows < num_rows)[:, None] & (columns < CONFIG.out_dim)
            tl.store(locate(outs, work, rows, CONFIG)[:, None] + columns, merged, ours)
            if lse is not None:
                tl.store(locate(lses, work, rows, CONFIG), log_sum, rows < num_rows)


@triton.jit
def _merge(
    outs: tl.tensor,
    lses: tl.tensor,
    cells: tl.tensor,
    columns: tl.tensor,
    parts: tl.tensor,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The output and log-sum-exp of some rows, whose first parts are in these cells."""
    every = tl.arange(0, MAX_PARTS)[:, None]
    logs = tl.load(lses + every * ROWS + cells[None, :], every < parts, MINUS_INF)
    largest = tl.maximum(tl.max(logs, 0), LOWEST)
    total = tl.sum(tl.exp(logs - largest[None, :]), 0)

    acc = tl.zeros([_MERGE_ROWS, columns.shape[1]], tl.float32)
    for start in range(0, parts, _MERGE_PARTS):
        for offset in tl.static_range(_MERGE_PARTS):  # unrolled, so that the loads overlap
            exists, part_cells = start + offset < parts, cells + (start + offset) * ROWS
            weights = tl.exp(tl.load(lses + part_cells, exists, MINUS_INF) - largest)
            values = tl.load(outs + part_cells[:, None] * columns.shape[1] + columns, exists, 0.0)
            acc += weights[:, None] * values
    return acc * tl.where(total == 0, 0.0, 1 / total)[:, None], largest + tl.log(total)
