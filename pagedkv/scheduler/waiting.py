"""The sequences that wait for a row."""

import heapq

from pagedkv.scheduler.request import Sequence


class WaitingQueue:
    """A heap by rank. Finished sequences are left in it, and are skipped when they surface."""

    def __init__(self) -> None:
        self._heap: list[tuple[tuple[int, int], Sequence]] = []
        self._num_finished = 0

    def push(self, sequence: Sequence) -> None:
        heapq.heappush(self._heap, (sequence.rank, sequence))

    def first(self) -> Sequence | None:
        while self._heap and self._heap[0][1].finished:
            self.pop()
        return self._heap[0][1] if self._heap else None

    def pop(self) -> None:
        heapq.heappop(self._heap)

    def note_finished(self) -> None:
        """Sweep now and then, or aborted prompts would pile up behind a sequence that waits."""
        self._num_finished += 1
        if 2 * self._num_finished > len(self._heap):
            self._heap = [item for item in self._heap if not item[1].finished]
            heapq.heapify(self._heap)
            self._num_finished = 0
