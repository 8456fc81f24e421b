"""Shared prefixes: find the stacks, and launch the two kernels that a decode call then adds."""

import torch
import triton
from torch import Tensor

from pagedkv.attention.call import Call, Stacks, Workspace
from pagedkv.attention.kernels.prefixes.attend import stack_kernel
from pagedkv.attention.kernels.prefixes.find import LEVELS, Costs, claim_kernel, group_kernel
from pagedkv.attention.kernels.prefixes.reduce import reduce_stacked_kernel
from pagedkv.attention.kernels.prefixes.schedule import balance_rest_kernel, balance_stacks_kernel
from pagedkv.attention.kernels.schedule import NONE, RECORD_SIZE
from pagedkv.attention.kernels.softmax import Layout
from pagedkv.attention.kernels.views import Partials
from pagedkv.attention.launch import arguments
from pagedkv.attention.tiles import prefixes as tiles
from pagedkv.attention.tiles.rules import DecodeTiles, HeadShape, padded, power_of_two
from pagedkv.gpu import runtime
from pagedkv.gpu.runtime import Hardware

_PLANNING = {"num_warps": 8, "num_stages": 1}


def allocate(
    card: Hardware, shape: HeadShape, max_batch_size: int, device: torch.device
) -> Stacks | None:
    """Room for the stacks of a plan, or None if a tile holds too few rows to gain."""
    chosen = tiles.stack_tiles(card, shape)
    stack_size = chosen.rows // shape.group_size
    if stack_size <= tiles.pass_cost(shape):
        return None
    workers = max(1, card.num_sms // shape.num_kv_heads)
    claims, record = max_batch_size * LEVELS.value, RECORD_SIZE.value
    slots = claims + (workers - 1) * stack_size  # each cut adds one for each member of a stack
    partial_lse = torch.empty(slots, shape.num_heads, dtype=torch.float32, device=device)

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
        row_parts=new(max_batch_size, record),
        partial_out=partial_lse.new_empty(*partial_lse.shape, padded(shape.v_head_dim)),
        partial_lse=partial_lse,
    )


def schedule(
    workspace: Workspace, block_tables: Tensor, seq_lens: Tensor, block_size: int,
    window: int | None, row_cost: int, min_keys: int, pass_cost: float, min_gain: int,
) -> None:  # fmt: skip
    """Write the stacks, their schedule, and split-KV's schedule for the other keys."""
    items, merges, _, _, stacks = workspace
    assert stacks is not None
    device, batch_size, stack_size = seq_lens.device, seq_lens.shape[0], stacks.members.shape[1]
    rows = max(256, power_of_two(stacks.row_parts.shape[0]))  # fewer would be no faster
    common = {"ROWS": rows, "PDL": runtime.hardware(device).has_pdl, **_PLANNING}
    runtime.launch(
        claim_kernel, (batch_size,), device,
        stacks.claims, block_tables, block_tables.stride(0), block_size, seq_lens, window,
        Costs(pass_cost, tiles.STACK_COST, tiles.MEMBER_COST), STACK=stack_size, **common,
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


def attend(call: Call, stacks: Stacks) -> None:
    """Attend to the shared keys. Split-KV's first stage comes next, and then `reduce`."""
    device = call.q.device
    card, shape = runtime.hardware(device), arguments.head_shape(call)
    chosen = tiles.stack_tiles(card, shape)
    limit = {"maxnreg": chosen.registers} if chosen.registers else {}  # only NVIDIA knows it
    runtime.launch(
        stack_kernel, (_count_workers(stacks) * shape.num_kv_heads,), device,
        arguments.qkv(call), stacks, call.block_tables, arguments.table_stride(call),
        arguments.scaling(call),
        L=arguments.layout(call, chosen.rows, chosen.keys), STACK=stacks.members.shape[1],
        WINDOWED=call.window is not None, PDL=card.has_pdl,
        num_warps=chosen.warps, num_stages=chosen.stages, **limit,
    )  # fmt: skip


def reduce(
    call: Call, workspace: Workspace, layout: Layout, split: DecodeTiles, per_cut: int
) -> None:
    """In place of split-KV's second stage, which has the settings `split`."""
    _, merges, partial_out, partial_lse, stacks = workspace
    assert stacks is not None
    device, (_, num_heads, v_tile) = call.q.device, partial_out.shape
    card = runtime.hardware(device)
    chosen = tiles.stack_tiles(card, arguments.head_shape(call))
    heads = max(1, split.reduce_warps * chosen.reduce_width // v_tile)
    num_rows, num_cuts = call.batch_size, merges.shape[0] - 1
    programs = max(num_rows * triton.cdiv(num_heads, heads), num_cuts * per_cut)
    runtime.launch(
        reduce_stacked_kernel, (programs,), device,
        Partials(stacks.partial_out, stacks.partial_lse), Partials(partial_out, partial_lse),
        stacks.row_parts, merges, arguments.results(call), num_rows, num_cuts, per_cut,
        L=layout, HEADS=heads, PARTS=chosen.reduce_parts, TILE=split.reduce_tile,
        PDL=card.has_pdl, num_warps=split.reduce_warps, num_stages=1,
    )  # fmt: skip


def _count_workers(stacks: Stacks) -> int:
    return stacks.items.shape[0] - stacks.claims.shape[0]
