"""The Triton back end's side of a `DecodePlan`. The other back ends plan nothing ahead."""

import torch
from torch import Tensor

from pagedkv.attention.backends import hopper_choice
from pagedkv.attention.call import Schedule, Workspace
from pagedkv.attention.tiles import prefixes as cascade_tiles
from pagedkv.attention.tiles.rules import HeadShape


class Planner:
    """A workspace for each range of batch sizes, and the launches that fill one."""

    def __init__(
        self,
        shape: HeadShape,
        device: torch.device,
        *,
        max_batch_size: int,
        max_seq_len: int,
        block_size: int,
        window: int | None,
        share_prefixes: bool,
    ) -> None:
        from pagedkv.attention.launch import split_kv  # needs Triton

        self._block_size, self._window = block_size, window
        self._cascade_costs = cascade_tiles.pass_cost(shape), cascade_tiles.min_gain(shape)
        max_keys = min(max_seq_len, window or max_seq_len)
        searched = cascade_tiles.max_searched(shape, max_batch_size, max_keys)
        hopper = hopper_choice.is_chosen(device)
        self.schedules: list[Schedule] = split_kv.prepare_plan(
            shape,
            max_batch_size,
            max_seq_len,
            block_size,
            device,
            searched * share_prefixes,
            hopper=hopper,
        )

    def update(self, block_tables: Tensor | None, seq_lens: Tensor, *, traced: bool) -> Workspace:
        """Schedule a batch, and return the workspace that holds it."""
        for schedule in self.schedules:
            if seq_lens.shape[0] <= schedule.max_batch_size:
                break
        workspace = schedule.workspace
        settings = self._window, schedule.row_cost, schedule.min_keys
        if workspace.cascades and block_tables is not None:
            run = _schedule_cascades_op if traced else _schedule_cascades
            rows = block_tables, seq_lens, self._block_size
            run(workspace.buffers, *rows, *settings, *self._cascade_costs)
            return workspace
        items, merges, partial_out, partial_lse, _ = workspace
        if workspace.splits_rows:
            (_schedule_op if traced else _schedule)(items, merges, seq_lens, *settings)
        else:  # a worker for each row
            items, merges = items[: len(seq_lens)], merges[: len(seq_lens)]
            (_keep_whole_op if traced else _keep_whole)(items, merges, seq_lens, self._window)
        return Workspace(items, merges, partial_out, partial_lse)


def scheduled_lengths(workspace: Workspace) -> dict[int, int]:
    """Each row's length at the last update. This syncs."""
    from pagedkv.attention.launch import schedule

    return schedule.scheduled_lengths(workspace)


def _schedule(
    items: Tensor,
    merges: Tensor,
    seq_lens: Tensor,
    window: int | None,
    row_cost: int,
    min_keys: int,
) -> None:
    from pagedkv.attention.launch import schedule

    schedule.balance(items, merges, seq_lens, None, window, row_cost, min_keys)


def _keep_whole(items: Tensor, merges: Tensor, seq_lens: Tensor, window: int | None) -> None:
    from pagedkv.attention.launch import schedule

    schedule.split_evenly(items, merges, seq_lens, window, min_keys=1)


def _schedule_cascades(
    workspace: list[Tensor], block_tables: Tensor, seq_lens: Tensor, block_size: int,
    window: int | None, row_cost: int, min_keys: int, pass_cost: float, min_gain: int,
) -> None:  # fmt: skip
    from pagedkv.attention.launch import prefixes

    prefixes.schedule(
        Workspace.of(workspace), block_tables, seq_lens, block_size, window, row_cost, min_keys,
        pass_cost, min_gain,
    )  # fmt: skip


_schedule_cascades_op = torch.library.custom_op(
    "pagedkv::_schedule_cascades", _schedule_cascades, mutates_args=("workspace",)
)
_keep_whole_op = torch.library.custom_op(
    "pagedkv::_keep_whole", _keep_whole, mutates_args=("items", "merges")
)
_schedule_op = torch.library.custom_op(
    "pagedkv::_schedule", _schedule, mutates_args=("items", "merges")
)
