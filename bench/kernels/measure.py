"""Check each contestant on a case, then time those that were right."""

import functools
import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from bench.kernels.contestant import Contestant, UnsupportedError
from pagedkv.tuning import timing
from pagedkv.tuning.cases import Case
from pagedkv.tuning.inputs import Inputs

ROUNDS = 8
GRAPH_US = 2500  # a graph lasts about this long at least, so that its launch weighs little
HOST_CALLS = 100  # in a round; so few that the device's queue never makes the host wait

Result = dict[str, Any]  # name, role and settings, then "us", "skipped" or "failed"


class WrongResultError(Exception):
    """A contestant's output is too far from the float32 reference."""


class Entry:
    """A contestant at work on some inputs. It keeps its last output for the first copy."""

    def __init__(self, contestant: Contestant, inputs: Inputs) -> None:
        self._contestant, self._inputs = contestant, inputs
        first, *others = inputs.calls(contestant.bind(inputs))
        # The call must not refer to `self`: a cycle would keep gigabytes until the collector ran.
        outputs: deque[Any] = deque(maxlen=1)
        self._outputs = outputs
        self.calls = [lambda: outputs.append(first()), *others]

    def check(self) -> float | None:
        """The last output's error, or None if the contestant has no output."""
        (output,) = self._outputs
        if output is None:
            return None
        error = self._inputs.error(torch.cat(output) if isinstance(output, tuple) else output)
        if error > self._contestant.tolerance:
            raise WrongResultError(f"relative error {error:.3g}")
        return round(error, 4)


def measure(
    case: Case,
    contestants: Sequence[Contestant],
    *,
    on_host: bool = False,
    device: str = "cuda",
    rounds: int = ROUNDS,
) -> list[Result]:
    """Each contestant's microseconds per call: in a CUDA graph, or of the host in eager calls."""
    inputs = functools.cache(lambda own: Inputs(own, device, num_copies=1 if on_host else None))
    results: list[Result] = [
        {"name": each.name, "role": each.role, "settings": each.settings} for each in contestants
    ]
    entries, graphs, samples = {}, {}, {}
    for index, contestant in enumerate(contestants):
        with _recording_faults(results[index]):
            entry = Entry(contestant, inputs(contestant.own_case(case)))
            entry.calls[0]()
            entry.check()
            if on_host:
                samples[index] = [_time_host(entry.calls[0]) for _ in range(rounds)]
            else:
                min_calls = contestant.min_calls or _min_calls(case)
                graphs[index] = timing.CallGraph(entry.calls, min_calls=min_calls)
            entries[index] = entry
    if graphs:
        samples = timing.time_graphs(graphs, rounds=rounds)
    for index, entry in entries.items():
        with _recording_faults(results[index]):
            # Checked again, since a race may show only when calls run back to back.
            results[index] |= {"error": entry.check(), **_summarize(samples[index])}
    return results


def _min_calls(case: Case) -> int:
    """From a guess at a call's time: the launch, the bytes or the arithmetic on a fast card."""
    guess_us = max(10, case.num_bytes / 3e6, case.num_flops / 7e8)
    return max(4, math.ceil(GRAPH_US / guess_us))


def _summarize(samples: list[float]) -> dict[str, float]:
    summaries = {"us": statistics.median(samples), "min_us": min(samples), "max_us": max(samples)}
    return {key: round(value, 2) for key, value in summaries.items()}


def _time_host(call: Callable[[], object]) -> float:
    _synchronize()
    start = time.perf_counter()
    for _ in range(HOST_CALLS):
        call()
    return 1e6 * (time.perf_counter() - start) / HOST_CALLS


@contextmanager
def _recording_faults(result: Result) -> Iterator[None]:
    try:
        yield
    except UnsupportedError as reason:
        result["skipped"] = str(reason)
    except Exception as error:
        result["failed"] = f"{type(error).__name__}: {error}"
        try:
            _synchronize()
        except RuntimeError:  # as after a bad address: nothing more can run in this process
            raise RuntimeError(f"{result['name']} broke the CUDA context") from error


def _synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
