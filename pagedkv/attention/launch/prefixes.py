"""Shared prefixes: find the cascades, and launch the two kernels that a decode call then adds."""

import torch
import triton
from torch import Tensor

from pagedkv.attention.call import Call, Cascades, Workspace
from pagedkv.attention.kernels.prefixes.attend import cascade_kernel
from pagedkv.attention.kernels.prefixes.find import LEVELS, Costs, group_kernel, segment_kernel
from pagedkv.attention.kernels.prefixes.reduce import reduce_cascaded_kernel
from pagedkv.attention.kernels.prefixes.schedule import balance_cascades_kernel, balance_rest_kernel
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
) -> Cascades | None:
    """Room for the cascades of a plan, or None if a tile holds too few rows to gain."""
    chosen = tiles.cascade_tiles(card, shape)
    cascade_size = chosen.rows // shape.group_size
    if cascade_size <= tiles.pass_cost(shape):
        return None
    workers = max(1, card.num_sms // shape.num_kv_heads)
    segments, record = max_batch_size * LEVELS.value, RECORD_SIZE.value
    slots = segments + (workers - 1) * cascade_size  # a boundary adds one for each member
    partial_lse = torch.empty(slots, shape.num_heads, dtype=torch.float32, device=device)

    def new(*size: int) -> Tensor:  # calls that are replayed before the first update find no work
        return torch.full(size, NONE.value, dtype=torch.int32, device=device)

    return Cascades(
        segments=new(segments, record),
        cascade_of=new(segments),
        first_slots=new(segments),
        wholes=new(segments, record),
        members=new(segments, cascade_size),
        num_parts=new(segments),
        items=new(workers + segments, record),
        row_parts=new(max_batch_size, record),
        partial_out=partial_lse.new_empty(*partial_lse.shape, padded(shape.v_head_dim)),
        partial_lse=partial_lse,
    )


def schedule(
    workspace: Workspace, block_tables: Tensor, seq_lens: Tensor, block_size: int,
    window: int | None, row_cost: int, min_keys: int, pass_cost: float, min_gain: int,
) -> None:  # fmt: skip
    """Write the cascades, their schedule, and split-KV's schedule for the other keys."""
    items, merges, _, _, cascades = workspace
    assert cascades is not None
    device, batch_size, cascade_size = seq_lens.device, seq_lens.shape[0], cascades.members.shape[1]
    rows = max(256, power_of_two(cascades.row_parts.shape[0]))  # fewer would be no faster
    common = {"ROWS": rows, "PDL": runtime.hardware(device).has_pdl, **_PLANNING}
    runtime.launch(
        segment_kernel, (batch_size,), device,
        cascades.segments, block_tables, block_tables.stride(0), block_size, seq_lens, window,
        Costs(pass_cost, tiles.CASCADE_COST, tiles.MEMBER_COST), MEMBERS=cascade_size, **common,
    )  # fmt: skip
    runtime.launch(
        group_kernel, (batch_size * LEVELS.value,), device,
        cascades, min_gain, MEMBERS=cascade_size, **common,
    )  # fmt: skip
    runtime.launch(
        balance_cascades_kernel, (_count_workers(cascades),), device,
        cascades, batch_size, tiles.CASCADE_COST, tiles.MIN_KEYS, **common,
    )  # fmt: skip
    runtime.launch(
        balance_rest_kernel, (merges.shape[0],), device,
        items, merges, cascades, seq_lens, batch_size, window, row_cost, min_keys, **common,
    )  # fmt: skip


def attend(call: Call, cascades: Cascades) -> None:
    """Attend to the shared keys. Split-KV's first stage comes next, and then `reduce`."""
    device = call.q.device
    card, shape = runtime.hardware(device), arguments.head_shape(call)
    chosen = tiles.cascade_tiles(card, shape)
    limit = {"maxnreg": chosen.registers} if chosen.registers else {}  # only NVIDIA knows it
    runtime.launch(
        cascade_kernel, (_count_workers(cascades) * shape.num_kv_heads,), device,
        arguments.qkv(call), cascades, call.block_tables, arguments.table_stride(call),
        None if call.alibi_slopes is None else call.seq_lens, arguments.scaling(call),
        L=arguments.layout(call, chosen.rows, chosen.keys), MEMBERS=cascades.members.shape[1],
        WINDOWED=call.window is not None, PDL=card.has_pdl,
        num_warps=chosen.warps, num_stages=chosen.stages, **limit,
    )  # fmt: skip


def reduce(
    call: Call, workspace: Workspace, layout: Layout, split: DecodeTiles, per_boundary: int
) -> None:
    """In place of split-KV's second stage, which has the settings `split`."""
    _, merges, partial_out, partial_lse, cascades = workspace
    assert cascades is not None
    device, (_, num_heads, v_tile) = call.q.device, partial_out.shape
    card = runtime.hardware(device)
    chosen = tiles.cascade_tiles(card, arguments.head_shape(call))
    heads = max(1, split.reduce_warps * chosen.reduce_width // v_tile)
    num_rows, num_boundaries = call.batch_size, merges.shape[0] - 1
    programs = max(num_rows * triton.cdiv(num_heads, heads), num_boundaries * per_boundary)
    runtime.launch(
        reduce_cascaded_kernel, (programs,), device,
        Partials(cascades.partial_out, cascades.partial_lse), Partials(partial_out, partial_lse),
        cascades.row_parts, merges, arguments.results(call), num_rows, num_boundaries, per_boundary,
        L=layout, HEADS=heads, PARTS=chosen.reduce_parts, TILE=split.reduce_tile,
        PDL=card.has_pdl, num_warps=split.reduce_warps, num_stages=1,
    )  # fmt: skip


def _count_workers(cascades: Cascades) -> int:
    return cascades.items.shape[0] - cascades.segments.shape[0]
