"""Shared prefixes: find the stacks, and launch the two kernels that a decode call then adds."""

import torch
from torch import Tensor

from pagedkv.attention import runtime
from pagedkv.attention.call import Call, Stacks, Workspace
from pagedkv.attention.kernels.schedule import NONE, RECORD_SIZE
from pagedkv.attention.kernels.softmax import Layout
from pagedkv.attention.kernels.views import Partials
from pagedkv.attention.launch import arguments
from pagedkv.attention.runtime import Hardware
from pagedkv.attention.sharing import tiles
from pagedkv.attention.sharing.attend import reduce_stacked_kernel, stack_kernel
from pagedkv.attention.sharing.find import LEVELS, claim_kernel, group_kernel
from pagedkv.attention.sharing.schedule import balance_rest_kernel, balance_stacks_kernel
from pagedkv.attention.tiles import DecodeTiles, HeadShape

_PLANNING = {"num_warps": 8, "num_stages": 1}


def allocate(
    card: Hardware, shape: HeadShape, max_batch_size: int, device: torch.device
) -> Stacks | None:
    """Room for the stacks of a plan, or None if no stack could have two rows."""
    chosen = tiles.stack_tiles(card, shape)
    stack_size = chosen.rows // shape.group_size
    if min(stack_size, max_batch_size) < 2:
        return None
    workers = max(1, card.num_sms * chosen.programs_per_sm // shape.num_kv_heads)
    rows = min(max_batch_size, tiles.MAX_ROWS)
    claims, record = rows * LEVELS.value, RECORD_SIZE.value

    def new(*size: int) -> Tensor:  # calls that are replayed before the first update find no work
        return torch.full(size, NONE.value, dtype=torch.int32, device=device)

    return Stacks(
        claims=new(claims, record),
        stack_of=new(claims),
        first_slots=new(claims),
        wholes=new(claims, record),
        members=new(claims, stack_size),
        num_parts=new(claims),
        items=new(workers + claims, record),
        merges=new(rows, record),
    )


def count_slots(stacks: Stacks, batch_size: int) -> int:
    """The most slots that stacks add: one for each claim and row, and a stack's at each cut."""
    rows = min(batch_size, stacks.merges.shape[0])
    return rows * (LEVELS.value + 1) + (_count_workers(stacks) - 1) * stacks.members.shape[1]


def schedule(
    workspace: Workspace, block_tables: Tensor, seq_lens: Tensor, block_size: int,
    window: int | None, row_cost: int, min_keys: int, pass_cost: float, min_gain: int,
) -> None:  # fmt: skip
    """Write the stacks, their schedule, and split-KV's schedule for the other keys."""
    items, merges, _, _, stacks = workspace
    assert stacks is not None
    device, batch_size, stack_size = seq_lens.device, seq_lens.shape[0], stacks.members.shape[1]
    rows = max(256, 1 << (stacks.merges.shape[0] - 1).bit_length())  # fewer would be no faster
    common = {"ROWS": rows, "PDL": runtime.hardware(device).has_pdl, **_PLANNING}
    runtime.launch(
        claim_kernel, (batch_size,), device,
        stacks.claims, block_tables, block_tables.stride(0), block_size, seq_lens, window,
        pass_cost, tiles.STACK_COST, STACK=stack_size, **common,
    )  # fmt: skip
    runtime.launch(
        group_kernel, (batch_size * LEVELS.value,), device,
        stacks, min_gain, STACK=stack_size, **common,
    )  # fmt: skip
    runtime.launch(
        balance_stacks_kernel, (_count_workers(stacks),), device,
        stacks, batch_size, tiles.STACK_COST, tiles.MIN_KEYS, **common,
    )  # fmt: skip
    runtime.launch(
        balance_rest_kernel, (merges.shape[0],), device,
        items, merges, stacks, seq_lens, batch_size, window, row_cost, min_keys, **common,
    )  # fmt: skip


def attend(call: Call, workspace: Workspace, stacks: Stacks) -> None:
    """Attend to the shared keys. Split-KV's first stage comes next, and then `reduce`."""
    device = call.q.device
    card, shape = runtime.hardware(device), arguments.head_shape(call)
    chosen = tiles.stack_tiles(card, shape)
    narrow = None
    if chosen.narrow:
        narrow = arguments.layout(call, *chosen.narrow[:2], transposed=chosen.narrow[2])
    runtime.launch(
        stack_kernel, (_count_workers(stacks) * shape.num_kv_heads,), device,
        arguments.qkv(call), Partials(workspace.partial_out, workspace.partial_lse), stacks,
        call.block_tables, arguments.table_stride(call), arguments.scaling(call),
        call.batch_size, call.capacity, call.k_cache.shape[0],
        WIDE=arguments.layout(call, chosen.rows, chosen.keys), NARROW=narrow,
        STACK=stacks.members.shape[1], WINDOWED=call.window is not None,
        PREFETCH=chosen.prefetch, PDL=card.has_pdl,
        num_warps=chosen.warps, num_stages=chosen.stages,
        **({"maxnreg": chosen.registers} if chosen.registers else {}),
    )  # fmt: skip


def reduce(
    call: Call, workspace: Workspace, stacks: Stacks, layout: Layout, split: DecodeTiles,
    per_cut: int,
) -> None:  # fmt: skip
    device, (num_rows, num_heads, _) = call.q.device, call.q.shape
    card = runtime.hardware(device)
    chosen = tiles.stack_tiles(card, arguments.head_shape(call))
    num_cuts = workspace.merges.shape[0] - 1
    per_row = max(1, min(card.num_sms * chosen.reduce_programs_per_sm // num_rows, num_heads))
    runtime.launch(
        reduce_stacked_kernel, (max(num_cuts * per_cut, num_rows * per_row),), device,
        Partials(workspace.partial_out, workspace.partial_lse), workspace.merges, stacks.merges,
        arguments.results(call), num_cuts, per_cut, num_rows, per_row,
        L=layout, CUT_TILE=split.reduce_tile, ROW_TILE=chosen.reduce_tile, PDL=card.has_pdl,
        num_warps=split.reduce_warps, num_stages=1,
    )  # fmt: skip


def _count_workers(stacks: Stacks) -> int:
    return stacks.items.shape[0] - stacks.claims.shape[0]
