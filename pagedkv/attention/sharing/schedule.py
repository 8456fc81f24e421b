"""Balance the stacks over their workers, and then what is left of each row over split-KV's.

A row that is in a stack leaves all its partial results in consecutive slots, for one merge:

    slots   | parts of its first stack | parts of its second | parts of its own keys |
"""

import triton
import triton.language as tl

from pagedkv.attention.call import Stacks
from pagedkv.attention.kernels import schedule
from pagedkv.attention.kernels.pdl import release_successor, wait_for_predecessor
from pagedkv.attention.kernels.schedule import GRAIN, NONE, Item, Merge
from pagedkv.attention.sharing.find import LEVELS, load_claim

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
    stack_parts = tl.sum(claim_parts, 1)
    stacked, split = stack_parts > 0, spread.num_parts > 1
    added = tl.where(stacked, stack_parts + 1, 0)  # its own keys need a slot even if not split
    first_slot = 2 * spread.first_worker + tl.cumsum(added) - added
    own_slot = tl.where(stacked | split, first_slot + stack_parts, NONE)
    schedule.store_items(items, rest, spread, share, own_slot, GRAIN)
    schedule.store_cut(merges, rest, spread, share, tl.where(stacked, NONE, own_slot))

    if tl.program_id(0) == 0:
        claim_slots = first_slot.to(tl.int32)[:, None] + tl.cumsum(claim_parts, 1) - claim_parts
        tl.store(stacks.first_slots + claims, claim_slots, mask=names != NONE)
        num_parts = tl.where(stacked, stack_parts + spread.num_parts, NONE)
        merge = Merge(num_parts, first_slot, tl.zeros_like(rows), rows, row.num_queries)
        schedule.store_records(stacks.merges, rows, merge, active)
