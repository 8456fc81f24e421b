"""Time kernels as a model runs them: back to back in a CUDA graph, on data that is not in L2."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch

__all__ = ["CallGraph", "num_copies", "time_calls", "time_graphs"]

Key = TypeVar("Key")

CYCLE_BYTES = 400_000_000  # eight times an H100's L2, so that no call finds its data there
MAX_COPIES = 2048  # keeps the graph of a tiny cache small; below 200 KB a copy, L2 may help
MIN_CALLS = 8  # a graph's first call has no predecessor to overlap with, so it must weigh little


def num_copies(num_bytes: int) -> int:
    """How many copies of a cache of this size the timed calls should cycle through."""
    return min(math.ceil(CYCLE_BYTES / max(num_bytes, 1)), MAX_COPIES)


class CallGraph:
    """A CUDA graph on the current device that cycles through `calls`, one per copy of a cache.

    The first call also runs once before the capture, so that it may compile. The others must
    differ from it only in their data. The cycle repeats until it has at least `min_calls` calls.
    """

    def __init__(
        self, calls: Sequence[Callable[[], object]], *, min_calls: int = MIN_CALLS
    ) -> None:
        self._calls = list(calls) * math.ceil(min_calls / len(calls))  # keeps their tensors alive
        self._graph = torch.cuda.CUDAGraph()
        calls[0]()
        torch.cuda.synchronize()
        # torch.cuda.graph() would also empty the allocator's cache, which takes longer than
        # most measurements.
        with torch.cuda.stream(torch.cuda.Stream()):
            self._graph.capture_begin()
            try:
                for call in self._calls:
                    call()
            finally:
                self._graph.capture_end()

    def __len__(self) -> int:
        return len(self._calls)

    def replay(self) -> None:
        """Queue one replay on the current stream."""
        self._graph.replay()


def time_graphs(graphs: Mapping[Key, CallGraph], *, rounds: int = 7) -> dict[Key, list[float]]:
    """Microseconds per call of each graph, once for each round.

    The graphs take turns, so that drift in clocks and power hits all alike. All replays are queued
    behind an untimed round, so none waits for the host.
    """
    keys = list(graphs)
    for key in keys:
        graphs[key].replay()
    order = [key for index in range(rounds) for key in _turns(keys, index)]
    marks = [_mark()]
    for key in order:
        graphs[key].replay()
        marks.append(_mark())
    torch.cuda.synchronize()
    samples: dict[Key, list[float]] = {key: [] for key in keys}
    for key, start, end in zip(order, marks, marks[1:], strict=False):
        samples[key].append(1000 * start.elapsed_time(end) / len(graphs[key]))
    return samples


def time_calls(
    calls: Sequence[Callable[[], object]], *, rounds: int = 7, min_calls: int = MIN_CALLS
) -> float:
    """The median microseconds per call of one `CallGraph`."""
    graph = CallGraph(calls, min_calls=min_calls)
    return statistics.median(time_graphs({0: graph}, rounds=rounds)[0])


def _turns(keys: list[Key], round_index: int) -> list[Key]:
    """Every second round runs backwards: a graph that always followed a frugal one would find
    the clocks higher than its rivals do."""
    first = round_index // 2 % max(len(keys), 1)
    turns = keys[first:] + keys[:first]
    return turns[::-1] if round_index % 2 else turns


def _mark() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
