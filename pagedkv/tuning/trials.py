"""Run candidate settings on the GPU: compile them, check their results, and time them."""

import functools
import math
import multiprocessing
import statistics
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from types import TracebackType

import torch
from triton.errors import TritonError

from pagedkv.attention.tiles import tuned
from pagedkv.attention.tiles.table import Tiles
from pagedkv.tuning import calls, timing
from pagedkv.tuning.cases import Case
from pagedkv.tuning.inputs import TOLERANCE, Inputs

ROUNDS = 3
MIN_CALLS = 4
MAX_COPIES = 128  # more would take longer to capture than to run


class Trials:
    """Times settings on the current CUDA device. As a context manager, it ends its compilers."""

    def __init__(self, num_compilers: int) -> None:
        context = multiprocessing.get_context("spawn")  # a fork could not use CUDA
        self._pool = ProcessPoolExecutor(num_compilers, context) if num_compilers > 1 else None
        self._device = torch.device("cuda", torch.cuda.current_device())
        self._compiled: set[Tiles] = set()

    def __enter__(self) -> "Trials":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)

    def time(self, case: Case, candidates: Sequence[Tiles]) -> list[float]:
        """Microseconds a call with each; infinity for one that does not compile or is wrong."""
        self._compile(case, candidates)
        num_copies = min(timing.num_copies(case.num_bytes), MAX_COPIES)
        inputs = Inputs(case, self._device, num_copies=num_copies)
        graphs = {}
        for settings in candidates:
            with tuned.forced(settings):
                if attend := _checked(inputs):
                    graphs[settings] = timing.CallGraph(inputs.calls(attend), min_calls=MIN_CALLS)
        samples = timing.time_graphs(graphs, rounds=ROUNDS)
        del graphs
        torch.cuda.empty_cache()  # of the graphs' private pools, which nothing else can reuse
        return [statistics.median(samples.get(settings, [math.inf])) for settings in candidates]

    def prefill_takes_tiles(self, case: Case) -> bool:
        """False if another kernel than the portable one serves the case, as on Hopper."""
        tuned.reload()
        _run_small(case, self._device)
        return tuned.prefill_tiles.cache_info().currsize > 0

    def _compile(self, case: Case, candidates: Sequence[Tiles]) -> None:
        """Fill Triton's cache on disk, from which this process then loads."""
        new = set(candidates) - self._compiled
        self._compiled |= new
        if self._pool is not None:
            list(self._pool.map(functools.partial(_compile, case, self._device), new))


def _compile(case: Case, device: torch.device, settings: Tiles) -> None:
    with tuned.forced(settings), torch.cuda.device(device):
        _run_small(case, device)


def _run_small(case: Case, device: torch.device) -> None:
    lengths = (256, 256)
    small = replace(case, seq_lens=lengths, query_lens=case.query_lens and lengths)
    _checked(Inputs(small, device, num_copies=1))


def _checked(inputs: Inputs) -> calls.Attend | None:
    """The case's call, if it compiles, fits the card and gives the right result."""
    attend = calls.prefill(inputs) if inputs.case.query_lens else calls.decode(inputs)
    try:
        out = attend(*inputs.caches[0])
    except TritonError:
        return None
    return attend if inputs.error(out) <= TOLERANCE else None
