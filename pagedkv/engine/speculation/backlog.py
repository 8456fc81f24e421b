"""The tokens that the draft model has not read yet, and what catching up on them would cost."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from pagedkv.scheduler import Step

# Work counts in passes over the draft model's weights. These fit a small model on a GPU.
TOKENS_A_PASS = 512  # whose arithmetic takes as long as one
KEYS_A_TOKEN = 4096  # attending to so many doubles a token's arithmetic
GUESSED_COST_OF_PASS = 0.25  # in plain steps, until one is timed
NUM_TIMES = 3  # a pass costs the least of its latest times, since noise only ever adds


class Gap(NamedTuple):
    """The positions of a row from `start` up to `stop`."""

    row: int
    start: int
    stop: int


class Backlog:
    """It counts each row's unread tokens, since the host may know a position only as a bound.

    Cached tokens count as unread: nothing says whether their blocks have the draft model's K and V.
    """

    def __init__(self) -> None:
        self._num_unread: collections.Counter[int] = collections.Counter()  # by row
        self._latest: tuple[Sequence[int], Sequence[int], Sequence[int]] = (), (), ()
        self._pass_times: collections.deque[float] = collections.deque(maxlen=NUM_TIMES)
        self._seconds_spent = 0.0

    def add(self, step: Step) -> None:
        """Note a step that the draft model takes no part in."""
        for admission in step.admissions:
            self._num_unread[admission.row] = admission.num_cached_tokens
        for row, count in zip(step.rows, step.query_lens, strict=True):
            self._num_unread[row] += count
        self._latest = step.rows, step.start_positions, step.query_lens

    def take(self, step: Step) -> list[Gap]:
        """What the draft model must read before `step`, which has drafts.

        A row with unread tokens has no drafts in flight, so its position is exact.
        """
        self._latest = (), (), ()
        return [
            Gap(row, position - count, position)
            for row, position in zip(step.rows, step.start_positions, strict=True)
            if (count := self._num_unread.pop(row, 0))
        ]

    def price(self, step_seconds: float) -> float:
        """Of catching up on the latest step's rows, in plain steps that take `step_seconds`."""
        gaps = [
            Gap(row, start + count - self._num_unread[row], start + count)
            for row, start, count in zip(*self._latest, strict=True)
        ]
        times = self._pass_times
        return _passes(gaps) * (min(times) / step_seconds if times else GUESSED_COST_OF_PASS)

    def note_time(self, gaps: Sequence[Gap], seconds: float) -> None:
        self._pass_times.append(seconds / _passes(gaps))
        self._seconds_spent += seconds

    def take_seconds_spent(self) -> float:
        """On catching up, since the last call."""
        seconds, self._seconds_spent = self._seconds_spent, 0.0
        return seconds


def _passes(gaps: Sequence[Gap]) -> float:
    tokens = sum(
        (stop - start) * (1 + (start + stop) / 2 / KEYS_A_TOKEN) for _, start, stop in gaps
    )
    return 1 + tokens / TOKENS_A_PASS if gaps else 0.0
