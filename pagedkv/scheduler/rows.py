"""All that an ordinary decode needs to know of a running sequence, in flat columns."""

from __future__ import annotations

from array import array
from collections.abc import Hashable

from pagedkv.scheduler.request import Epoch

_NO_OUTPUT = array("Q")


class Rows:
    """Each column has an item for each row, which means nothing while the row is free.

    Following each sequence's own objects takes some twenty cache lines a token, and in a large
    batch every one of them misses. So a step reads these columns, and turns to the objects only
    for a row that has reached one of its limits.
    """

    def __init__(self, size: int) -> None:
        self.free = list(reversed(range(size)))
        self.epochs: list[Epoch | None] = [None] * size
        # For scheduling
        self.num_scheduled = array("q", [0]) * size
        self.position_limits = array("q", [0]) * size
        """Below this position the row decodes, and has a slot to write to."""
        self.are_streamed = bytearray(size)
        # For committing
        self.request_ids: list[Hashable] = [None] * size
        self.samples = array("q", [0]) * size
        self.stop_token_ids: list[frozenset[int]] = [frozenset()] * size
        self.outputs: list[array[int]] = [_NO_OUTPUT] * size
        self.output_limits = array("q", [0]) * size
        """While its output is shorter, a token neither follows a full block nor is the last."""

    def occupy(self, epoch: Epoch) -> None:
        row, sequence = epoch.row, epoch.sequence
        self.epochs[row] = sequence.epoch = epoch
        self.num_scheduled[row] = epoch.num_committed
        self.position_limits[row] = self.output_limits[row] = 0
        self.are_streamed[row] = sequence.request.is_streamed
        self.request_ids[row] = sequence.request.id
        self.samples[row] = sequence.sample
        self.stop_token_ids[row] = sequence.request.stop_token_ids
        self.outputs[row] = sequence.output

    def vacate(self, epoch: Epoch) -> None:
        row = epoch.row
        self.epochs[row] = epoch.sequence.epoch = self.request_ids[row] = None
        self.outputs[row] = _NO_OUTPUT
        self.free.append(row)

    def num_behind(self, epoch: Epoch) -> int:
        """How many of the tokens it came in with are not scheduled yet."""
        return epoch.num_admitted - self.num_scheduled[epoch.row]

    def num_ready(self, epoch: Epoch) -> int:
        """How many of those its next chunk may take."""
        end = min(epoch.num_admitted, epoch.num_reserved, *epoch.snapshot_lengths)
        return end - self.num_scheduled[epoch.row]

    def is_fully_scheduled(self, epoch: Epoch) -> bool:
        return self.num_scheduled[epoch.row] == epoch.num_to_compute
