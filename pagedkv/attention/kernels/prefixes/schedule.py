"""Balance the cascades over their workers, and then what is left of each row over split-KV's."""

import triton
import triton.language as tl

from pagedkv.attention.call import Cascades
from pagedkv.attention.kernels import schedule
from pagedkv.attention.kernels.prefixes.find import LEVELS, load_segment
from pagedkv.attention.kernels.prefixes.reduce import RowParts
from pagedkv.attention.kernels.schedule import GRAIN, NONE, Item
from pagedkv.gpu.pdl import release_successor, wait_for_predecessor

CASCADE_GRAIN = tl.constexpr(128)  # whole tiles, since a part of one takes as long


@triton.jit(do_not_specialize=["batch_size", "cascade_cost", "min_keys"])
def balance_cascades_kernel(
    cascades: Cascades,
    batch_size: tl.tensor,
    cascade_cost: tl.tensor,
    min_keys: tl.tensor,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each program writes one worker's items, whose slots count the parts of a cascade from 0."""
    release_successor(PDL)
    wait_for_predecessor(PDL)
    names = tl.arange(0, ROWS * LEVELS)
    whole = schedule.load_item(cascades.wholes, tl.where(names < batch_size * LEVELS, names, NONE))
    active = whole.row != NONE
    keys = tl.where(active, whole.end - whole.start, 0)
    share = schedule.take_share(cascades.items, None, keys, active, cascade_cost, min_keys)
    spread = schedule.spread_rows(whole, active, share, 0, tl.num_programs(0), cascade_cost)
    schedule.store_items(cascades.items, whole, spread, share, tl.zeros_like(names), CASCADE_GRAIN)
    if tl.program_id(0) == 0:
        tl.store(cascades.num_parts + names, spread.num_parts.to(tl.int32), mask=active)


@triton.jit(
    do_not_specialize=["batch_size", "window", "row_cost", "min_keys"],
    do_not_specialize_on_alignment=["seq_lens"],
)
def balance_rest_kernel(
    items: tl.tensor,
    merges: tl.tensor,
    cascades: Cascades,
    seq_lens: tl.tensor,
    batch_size: tl.tensor,
    window: tl.tensor,
    row_cost: tl.tensor,
    min_keys: tl.tensor,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """As `balance_kernel`, for the keys that no cascade covers. With no cascades the two agree."""
    # In this order, so that any later kernel may read the cascades' items before its own wait.
    wait_for_predecessor(PDL)
    release_successor(PDL)
    rows = tl.arange(0, ROWS)
    active, row = schedule.read_rows(seq_lens, None, rows, batch_size, window, 1)
    segments = rows[:, None] * LEVELS + tl.arange(0, LEVELS)[None, :]
    names = tl.load(cascades.cascade_of + segments, mask=segments < batch_size * LEVELS, other=NONE)
    segment_parts = tl.load(cascades.num_parts + names, mask=names != NONE, other=0)
    start = tl.maximum(
        tl.max(load_segment(cascades.segments, segments, names != NONE).end, 1), row.start
    )
    rest = Item(rows, start, row.end, rows, rows, rows, row.num_queries, row.seq_len)

    share = schedule.take_share(items, merges, rest.end - rest.start, active, row_cost, min_keys)
    spread = schedule.spread_rows(rest, active, share, 0, tl.num_programs(0), row_cost)
    num_shared = tl.sum(segment_parts, 1)
    cascaded = num_shared > 0  # such a row needs a slot even if whole, and no merge record
    first_own = 2 * spread.first_worker + tl.cumsum(cascaded.to(tl.int32)) - cascaded.to(tl.int32)
    first_own = tl.where(cascaded | (spread.num_parts > 1), first_own, NONE)
    schedule.store_items(items, rest, spread, share, first_own, GRAIN)
    schedule.store_boundary(merges, rest, spread, share, tl.where(cascaded, NONE, first_own))

    if tl.program_id(0) == 0:
        first_shared = tl.cumsum(num_shared) - num_shared
        first_slots = first_shared[:, None] + tl.cumsum(segment_parts, 1) - segment_parts
        tl.store(cascades.first_slots + segments, first_slots, mask=names != NONE)
        parts = RowParts(
            tl.where(cascaded, num_shared, NONE), first_shared, spread.num_parts, first_own
        )
        schedule.store_records(cascades.row_parts, rows, parts, active)
