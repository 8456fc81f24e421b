"""Find, from the block tables alone, which rows should attend to which keys together.

Each row has up to LEVELS segments, one after the other along its keys. A segment is a range of keys
that another row, its leader, has too, which is checked entry by entry. Rows with equal segments
form a cascade.

    row 0   | system prompt | question A | own |
    row 1   | system prompt | own            |      segments of row 2: up to the end of the system
    row 2   | system prompt | question A | own |    prompt, then of question A, both led by row 0

Whatever the search and the estimates get wrong costs only time: the check alone makes it exact.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from pagedkv.attention.call import Cascades
from pagedkv.attention.kernels.schedule import (
    GRAIN,
    NONE,
    RECORD_SIZE,
    Item,
    read_rows,
    store_records,
)
from pagedkv.gpu.pdl import release_successor, wait_for_predecessor

LEVELS = tl.constexpr(2)
CHECK_CHUNK = tl.constexpr(2048)  # table entries


class Segment(NamedTuple):
    """Segment i belongs to row i // LEVELS."""

    leader: Any  # NONE if the row shares nothing
    floor: Any  # where the row's segment before this one ends
    start: Any  # later than the floor if a window hides keys from the row
    end: Any
    gain: Any  # the row's part of what its cascades save, in keys read


class Costs(NamedTuple):
    """What a cascade takes, in keys that one row reads."""

    key: Any  # for each cascade that passes over it
    start: Any  # of a cascade, in its own keys
    member: Any


class Tables(NamedTuple):
    entries: Any
    stride: Any
    block_size: Any


@triton.jit
def load_segment(segments: tl.tensor, index: tl.tensor, valid: tl.tensor) -> Segment:
    at = segments + index * RECORD_SIZE
    return Segment(
        tl.load(at, mask=valid, other=NONE),
        tl.load(at + 1, mask=valid, other=0),
        tl.load(at + 2, mask=valid, other=0),
        tl.load(at + 3, mask=valid, other=0),
        tl.load(at + 4, mask=valid, other=0),
    )


@triton.jit(
    do_not_specialize=["table_stride", "block_size", "window"],
    do_not_specialize_on_alignment=["block_tables", "seq_lens"],
)
def segment_kernel(
    segments: tl.tensor,
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    block_size: tl.tensor,
    seq_lens: tl.tensor,
    window: tl.tensor,
    costs: Costs,
    ROWS: tl.constexpr,
    MEMBERS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program for each row, which it compares with all ROWS at once."""
    release_successor(PDL)
    wait_for_predecessor(PDL)
    tables = Tables(block_tables, table_stride, block_size)
    row, rows, batch_size = tl.program_id(0), tl.arange(0, ROWS), tl.num_programs(0)
    _, own = read_rows(seq_lens, None, row, batch_size, window, 1)
    _, others = read_rows(seq_lens, None, rows, batch_size, window, 1)
    common = _common_keys(tables, own, others) // GRAIN * GRAIN

    floor = tl.zeros([], tl.int32)
    for level in range(LEVELS):
        start = tl.maximum(floor, own.start)
        end, gain = _best_end(common, start, costs, MEMBERS)
        leader = tl.min(tl.where(common >= end, rows, ROWS))
        holds = (end > start) & _same_blocks(tables, row, leader, start, end)
        segment = Segment(
            tl.where(holds, leader, NONE), floor, start, end, tl.where(holds, gain, 0)
        )
        store_records(segments, row * LEVELS + level, segment, True)
        floor = tl.where(holds, end, floor)


@triton.jit(do_not_specialize=["min_gain"])
def group_kernel(
    cascades: Cascades,
    min_gain: tl.tensor,
    ROWS: tl.constexpr,
    MEMBERS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program for each segment. Equal ones fill cascades in order, each named by its first.

    There are no cascades unless together they save more than running them at all takes.
    """
    release_successor(PDL)
    wait_for_predecessor(PDL)
    index, indices = tl.program_id(0), tl.arange(0, ROWS * LEVELS)
    own = load_segment(cascades.segments, index, True)
    others = load_segment(cascades.segments, indices, indices < tl.num_programs(0))
    cascaded = (own.leader != NONE) & (tl.sum(others.gain.to(tl.int64)) >= min_gain)

    equal = (others.leader == own.leader) & (others.floor == own.floor) & (others.end == own.end)
    ranks = tl.cumsum(equal.to(tl.int32)) - 1
    rank = tl.sum((equal & (indices < index)).to(tl.int32))
    together = equal & (ranks // MEMBERS == rank // MEMBERS)
    name = tl.min(tl.where(together, indices, index))
    tl.store(cascades.cascade_of + index, tl.where(cascaded, name, NONE))
    tl.store(cascades.members + name * MEMBERS + rank % MEMBERS, index, mask=cascaded)

    start = tl.min(tl.where(together, others.start, own.start))
    size = tl.sum(together.to(tl.int32))
    leader = tl.where(cascaded & (name == index), own.leader, NONE)
    whole = Item(leader, start, own.end, index, index, name, size, own.end)
    store_records(cascades.wholes, index, whole, True)


@triton.jit
def _common_keys(tables: Tables, own: Item, others: Item) -> tl.tensor:
    """Where each row parts from this one, by bisection: tables that part seldom meet again.

    It looks at the first visible block first, which settles a batch that shares nothing.
    """
    shorter = tl.minimum(others.end, own.end)
    high = tl.cdiv(shorter, tables.block_size)
    low = tl.where(others.row == own.row, high, tl.minimum(own.start // tables.block_size, high))
    column = low
    while tl.max(high - low) > 0:
        unsettled = low < high
        ours = _entries(tables, own.row, column, unsettled)
        same = ours == _entries(tables, others.row, column, unsettled)
        low = tl.where(unsettled & same, column + 1, low)
        high = tl.where(unsettled & ~same, column, high)
        column = low + (high - low) // 2
    return tl.minimum(low.to(tl.int64) * tables.block_size, shorter).to(tl.int32)


@triton.jit
def _best_end(
    common: tl.tensor, start: tl.tensor, costs: Costs, MEMBERS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The end of the segment that saves most, or `start` if none saves; and the gain for each row.

    Every row that shares those keys weighs them alike, so they agree with no need to confer.
    """
    best_end, best_gain, best_rows = start, tl.zeros([], tl.float32), tl.full([], 1, tl.int32)
    end = tl.max(common)
    while end > start:
        num_rows, keys = tl.sum((common >= end).to(tl.int32)), (end - start).to(tl.float32)
        passes = tl.cdiv(num_rows, MEMBERS) * (keys + costs.start) * costs.key
        gain = num_rows * (keys - costs.member) - passes
        if gain > best_gain:
            best_end, best_gain, best_rows = end, gain, num_rows
        end = tl.max(tl.where(common < end, common, 0))
    return best_end, (best_gain / best_rows).to(tl.int32)


@triton.jit
def _same_blocks(
    tables: Tables, row: tl.tensor, other: tl.tensor, start: tl.tensor, end: tl.tensor
) -> tl.tensor:
    """Whether two rows keep the keys from `start` up to `end` in the same blocks."""
    first, last = start // tables.block_size, tl.cdiv(end, tables.block_size)
    differ = tl.zeros([CHECK_CHUNK], tl.int1)
    for column in range(first, tl.where(end > start, last, first), CHECK_CHUNK):
        columns = column + tl.arange(0, CHECK_CHUNK)
        valid = columns < last
        differ |= _entries(tables, row, columns, valid) != _entries(tables, other, columns, valid)
    return tl.max(differ.to(tl.int32)) == 0


@triton.jit
def _entries(tables: Tables, rows: tl.tensor, columns: tl.tensor, valid: tl.tensor) -> tl.tensor:
    return tl.load(tables.entries + rows.to(tl.int64) * tables.stride + columns, valid, other=0)
