"""Split-KV's workspaces, and the launches that write a schedule into one."""

import torch
import triton
from torch import Tensor

from pagedkv.attention.call import Call, Cascades, Workspace
from pagedkv.attention.kernels.schedule import (
    NONE,
    RECORD_SIZE,
    Item,
    balance_kernel,
    split_evenly_kernel,
)
from pagedkv.attention.launch.division import Division
from pagedkv.attention.tiles.rules import padded
from pagedkv.gpu import runtime

SCHEDULE_CHUNK = 512


def balance(
    items: Tensor,
    merges: Tensor,
    seq_lens: Tensor,
    query_starts: Tensor | None,
    window: int | None,
    row_cost: int,
    min_keys: int,
    max_queries: int | None = None,
) -> None:
    """Write the schedule that gives every worker the same load. It leaves out longer rows."""
    device = seq_lens.device
    runtime.launch(
        balance_kernel, (merges.shape[0],), device,
        items, merges, seq_lens, query_starts, seq_lens.shape[0], window, row_cost, min_keys,
        max_queries, CHUNK=SCHEDULE_CHUNK, PDL=runtime.hardware(device).has_pdl,
        num_warps=8, num_stages=1,
    )  # fmt: skip


def scheduled_lengths(workspace: Workspace) -> dict[int, int]:
    """The length of each row in the workers' chains."""
    items = [Item(*record) for record in workspace.items.tolist()]
    lengths = {}
    for index in range(workspace.merges.shape[0]):
        while index != NONE.value and (item := items[index]).row != NONE.value:
            lengths[item.row], index = item.seq_len, item.link
    return lengths


def balance_call(call: Call, division: Division, max_queries: int | None = None) -> Workspace:
    assert call.seq_lens is not None
    workspace = balanced_workspace(division, call.batch_size, call.q.device)
    balance(
        workspace.items, workspace.merges, call.seq_lens, call.query_starts, call.window,
        *division.costs, max_queries,
    )  # fmt: skip
    return workspace


def split_evenly(
    items: Tensor, merges: Tensor, seq_lens: Tensor, window: int | None, min_keys: int
) -> None:
    """Write the schedule that gives each row as many of the workers."""
    device, (workers, _), (batch_size,) = seq_lens.device, merges.shape, seq_lens.shape
    runtime.launch(
        split_evenly_kernel, (triton.cdiv(workers, SCHEDULE_CHUNK),), device,
        items, merges, seq_lens, batch_size, window, workers // max(batch_size, 1), min_keys,
        CHUNK=SCHEDULE_CHUNK, PDL=runtime.hardware(device).has_pdl,
    )  # fmt: skip


def split_call(call: Call, division: Division, max_parts: int, min_keys: int) -> Workspace:
    assert call.seq_lens is not None
    workspace = even_workspace(division, call.batch_size, max_parts, call.q.device)
    split_evenly(workspace.items, workspace.merges, call.seq_lens, call.window, min_keys)
    return workspace


def even_workspace(
    division: Division, batch_size: int, max_parts: int, device: torch.device
) -> Workspace:
    workers = batch_size * max_parts
    return _allocate(division, workers, workers, workers if max_parts > 1 else 1, device)


def balanced_workspace(
    division: Division, batch_size: int, device: torch.device, cascades: Cascades | None = None
) -> Workspace:
    """Only a worker's first and last item can be part of a split row, hence two slots each.

    A row that is in a cascade needs one even if it is whole.
    """
    slots = 2 * division.workers + (batch_size if cascades else 0)
    workspace = _allocate(division, division.workers, division.workers + batch_size, slots, device)
    return workspace._replace(cascades=cascades)


def _allocate(
    division: Division, workers: int, items: int, slots: int, device: torch.device
) -> Workspace:
    pairs, v_tile = division.queries * division.shape.num_heads, padded(division.shape.v_head_dim)
    return Workspace(
        torch.empty(items, RECORD_SIZE.value, dtype=torch.int32, device=device),
        torch.empty(workers, RECORD_SIZE.value, dtype=torch.int32, device=device),
        torch.empty(slots, pairs, v_tile, dtype=torch.float32, device=device),
        torch.empty(slots, pairs, dtype=torch.float32, device=device),
    )
