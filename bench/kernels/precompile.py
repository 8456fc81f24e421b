"""Fill Triton's cache with pagedkv's kernels for some suites, in several processes at once."""

import collections
import contextlib
import multiprocessing
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import torch

from bench.kernels.contestant import Contestant, UnsupportedError
from bench.kernels.suites import Suite
from pagedkv.tuning.cases import Case
from pagedkv.tuning.inputs import Inputs

Job = list[tuple[Case, Contestant]]


def precompile(suites: Mapping[str, Suite], num_processes: int) -> list[str]:
    """Call each of our contestants once on each case. Returns what went wrong."""
    # Cases that differ only in their lengths mostly share kernels, so they go to one process.
    jobs: dict[tuple[Case, bool], Job] = collections.defaultdict(list)
    for suite in suites.values():
        for case in suite.cases:
            shape = replace(case, seq_lens=(), query_lens=None), case.query_lens is None
            jobs[shape] += [(case, each) for each in suite.contestants if each.is_ours]
    longest_first = sorted(jobs.values(), key=len, reverse=True)
    with ProcessPoolExecutor(num_processes, multiprocessing.get_context("spawn")) as pool:
        return [fault for faults in pool.map(_run, longest_first) for fault in faults]


def _run(job: Job) -> list[str]:
    faults = []
    for case, contestant in job:
        try:
            with contextlib.suppress(UnsupportedError):
                _call_once(contestant.own_case(case), contestant)
        except Exception as error:
            faults.append(f"{contestant.name} on {case.name}: {type(error).__name__}: {error}")
        torch.cuda.empty_cache()  # the processes share the card's memory
    return faults


def _call_once(case: Case, contestant: Contestant) -> None:
    inputs = Inputs(case, num_copies=1)
    contestant.bind(inputs)(*inputs.caches[0])
    torch.cuda.synchronize()
