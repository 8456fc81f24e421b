"""Balance the stacks over their workers, and then what is left of each row over split-KV's."""

import triton
import triton.language as tl

from pagedkv.attention.call import Stacks
from pagedkv.attention.kernels import schedule
from pagedkv.attention.kernels.prefixes.find import LEVELS, load_claim
from pagedkv.attention.kernels.prefixes.reduce import RowParts
from pagedkv.attention.kernels.schedule import GRAIN, NONE, Item
from pagedkv.gpu.pdl import release_successor, wait_for_predecessor

STACK_GRAIN = tl.constexpr(128)  # whole tiles, since a part of one takes as long


@triton.jit(do_not_specialize=["batch_size", "stack_cost", "min_keys"])
def balance_stacks_kernel(
    stacks: Stacks,
    batch_size: tl.tensor,
    stack_cost: tl.tensor,
    min_keys: tl.tensor,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each program writes one worker's items, whose slots count the parts of a stack from 0."""
    release_successor(PDL)
    wait_for_predecessor(PDL)
    names = tl.arange(0, ROWS * LEVELS)
    whole = schedule.load_item(stacks.wholes, tl.where(names < batch_size * LEVELS, names, NONE))
    active = whole.row != NONE
    keys = tl.where(active, whole.end - whole.start, 0)
    share = schedule.take_share(stacks.items, None, keys, active, stack_cost, min_keys)
    spread = schedule.spread_rows(whole, active, share, 0, tl.num_programs(0), stack_cost)
    schedule.store_items(stacks.items, whole, spread, share, tl.zeros_like(names), STACK_GRAIN)
    if tl.program_id(0) == 0:
        tl.store(stacks.num_parts + names, spread.num_parts.to(tl.int32), mask=active)


@triton.jit(
    do_not_specialize=["batch_size", "window", "row_cost", "min_keys"],
    do_not_specialize_on_alignment=["seq_lens"],
)
def balance_rest_kernel(
    items: tl.tensor,
    merges: tl.tensor,
    stacks: Stacks,
    seq_lens: tl.tensor,
    batch_size: tl.tensor,
    window: tl.tensor,
    row_cost: tl.tensor,
    min_keys: tl.tensor,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """As `balance_kernel`, for the keys that no stack covers. With no stacks the two agree."""
    # In this order, so that any later kernel may read the stacks' items before its own wait.
    wait_for_predecessor(PDL)
    release_successor(PDL)
    rows = tl.arange(0, ROWS)
    active, row = schedule.read_rows(seq_lens, None, rows, batch_size, window, 1)
    claims = rows[:, None] * LEVELS + tl.arange(0, LEVELS)[None, :]
    names = tl.load(stacks.stack_of + claims, mask=claims < batch_size * LEVELS, other=NONE)
    claim_parts = tl.load(stacks.num_parts + names, mask=names != NONE, other=0)
    start = tl.maximum(tl.max(load_claim(stacks.claims, claims, names != NONE).end, 1), row.start)
    rest = Item(rows, start, row.end, rows, rows, rows, row.num_queries, row.seq_len)

    share = schedule.take_share(items, merges, rest.end - rest.start, active, row_cost, min_keys)
    spread = schedule.spread_rows(rest, active, share, 0, tl.num_programs(0), row_cost)
    num_shared = tl.sum(claim_parts, 1)
    stacked = num_shared > 0  # such a row needs a slot even if it is not split, and has no cuts
    first_own = 2 * spread.first_worker + tl.cumsum(stacked.to(tl.int32)) - stacked.to(tl.int32)
    first_own = tl.where(stacked | (spread.num_parts > 1), first_own, NONE)
    schedule.store_items(items, rest, spread, share, first_own, GRAIN)
    schedule.store_cut(merges, rest, spread, share, tl.where(stacked, NONE, first_own))

    if tl.program_id(0) == 0:
        first_shared = tl.cumsum(num_shared) - num_shared
        first_slots = first_shared[:, None] + tl.cumsum(claim_parts, 1) - claim_parts
        tl.store(stacks.first_slots + claims, first_slots, mask=names != NONE)
        parts = RowParts(
            tl.where(stacked, num_shared, NONE), first_shared, spread.num_parts, first_own
        )
        schedule.store_records(stacks.row_parts, rows, parts, active)
