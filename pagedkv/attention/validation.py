"""The checks of `validate=True`, which read lengths and block ids and so wait for the device."""

from collections.abc import Callable

import torch
from torch import Tensor

from pagedkv.attention.call import Call
from pagedkv.errors import InvalidArgumentError


def validate_call(call: Call) -> None:
    """Raise unless the call reads only memory that belongs to its tensors."""
    if call.seq_lens is None:
        return
    _refuse_capture(call.q)
    seq_lens = call.seq_lens.long()
    _require_range("seq_lens", seq_lens, 0, call.capacity, "what a row's blocks hold")
    num_queries: Tensor | int = 1
    if call.query_starts is not None:
        starts = call.query_starts.long()
        _require_range("query_starts", starts, 0, call.q.shape[0], "the tokens of q")
        num_queries = starts.diff()
        if starts[0] != 0 or (num_queries < 0).any():
            raise InvalidArgumentError("query_starts must begin with 0 and never fall")
    if call.block_tables is not None:
        num_blocks, block_size = call.k_cache.shape[:2]
        first_keys = torch.arange(call.block_tables.shape[1], device=seq_lens.device) * block_size
        used = first_keys < seq_lens[:, None]
        if call.window is not None:
            window_starts = seq_lens - num_queries + 1 - call.window
            used &= first_keys + block_size > window_starts[:, None]
        if used.any():
            blocks = call.block_tables.where(used, 0)
            _require_range("block_tables", blocks, 0, num_blocks - 1, "the cache's blocks")


def validate_plan(scheduled_lengths: Callable[[], dict[int, int]], seq_lens: Tensor) -> None:
    _refuse_capture(seq_lens)
    lengths = seq_lens.tolist()
    for row, length in scheduled_lengths().items():
        if lengths[row] != length:
            raise InvalidArgumentError(
                f"plan is stale: seq_lens[{row}] is {lengths[row]:,}, but was {length:,} at the "
                "last plan.update()"
            )


def validate_slots(slots: Tensor, num_slots: int) -> None:
    _refuse_capture(slots)
    _require_range("slots", slots.long(), -1, num_slots - 1, "the cache's slots, or -1")


def _refuse_capture(tensor: Tensor) -> None:
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        raise InvalidArgumentError("validate=True syncs, so it cannot be captured in a CUDA graph")


def _require_range(name: str, values: Tensor, low: int, high: int, meaning: str) -> None:
    outside = ((values < low) | (values > high)).nonzero()
    if len(outside):
        index = outside[0].tolist()
        raise InvalidArgumentError(
            f"{name}{index} is {values[tuple(index)].item():,}, "
            f"outside {low:,} to {high:,} ({meaning})"
        )
