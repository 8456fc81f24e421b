"""Measure pagedkv."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from bench.engine.workloads import LIMITS, TEMPERATURE, Workload
from pagedkv import LLM, RequestOutputKind, SamplingParams
from pagedkv.engine.runner import LaunchedStep, Runner


def start(folder: Path, options: dict[str, Any]) -> LLM:
    return LLM(folder, load_format="dummy", **LIMITS | options)


def params(length: int, **options: Any) -> SamplingParams:
    return SamplingParams(temperature=TEMPERATURE, ignore_eos=True, max_tokens=length, **options)


def offline(llm: LLM, workload: Workload) -> dict[str, Any]:
    """One `generate` call, from token ids to text, that starts with an empty prefix cache."""
    llm.reset_prefix_cache()
    all_params = [params(length) for length in workload.output_lens]
    before = llm.stats()
    with _watch_steps() as steps:
        start = time.perf_counter()
        outputs = llm.generate(workload.prompts, all_params, use_tqdm=False)
        seconds = time.perf_counter() - start
    return {
        **workload.rate(outputs, seconds),
        "num_steps": steps.count,
        "host_us_per_step": 1e6 * (seconds - steps.waited) / steps.count,
        "gpu_busy_share": steps.device_seconds() / seconds,
        "num_cached_tokens": llm.stats().num_cached_tokens - before.num_cached_tokens,
        "num_preemptions": llm.stats().num_preemptions - before.num_preemptions,
    }


def online(llm: LLM, workload: Workload, arrivals: list[float]) -> dict[str, Any]:
    """Stream requests that arrive at given times. Latency counts from then, not from pick-up."""
    llm.reset_prefix_cache()
    engine = llm.llm_engine
    token_times: list[list[float]] = [[] for _ in arrivals]
    start, index = time.perf_counter(), 0
    while index < len(arrivals) or engine.has_unfinished_requests():
        while index < len(arrivals) and arrivals[index] <= time.perf_counter() - start:
            streamed = params(workload.output_lens[index], output_kind=RequestOutputKind.DELTA)
            engine.add_request(str(index), workload.prompts[index], streamed)
            index += 1
        outputs = engine.step()
        now = time.perf_counter() - start
        for output in outputs:
            token_times[int(output.request_id)].append(now)
    first = [times[0] - arrival for times, arrival in zip(token_times, arrivals, strict=True)]
    gaps = [late - early for times in token_times for early, late in itertools.pairwise(times)]
    return {
        "num_requests": len(arrivals),
        "tokens_per_s": workload.num_output_tokens / (time.perf_counter() - start),
        "first_token_ms": _percentiles(first),
        "between_tokens_ms": _percentiles(gaps),
    }


def _percentiles(seconds: list[float]) -> dict[str, float]:
    return {f"p{share}": 1000 * float(np.percentile(seconds, share)) for share in (50, 99)}


class _Steps:
    """What the host waited for steps, and CUDA events before and after each."""

    def __init__(self) -> None:
        self.count = 0
        self.waited = 0.0
        self.events: list[torch.cuda.Event] = []

    def mark(self, stream: torch.cuda.Stream | None) -> None:
        if stream is not None:
            self.events.append(stream.record_event(torch.cuda.Event(enable_timing=True)))

    def device_seconds(self) -> float:
        if self.events:
            self.events[-1].synchronize()
        pairs = zip(self.events[::2], self.events[1::2], strict=True)
        return sum(start.elapsed_time(end) for start, end in pairs) / 1000


@contextlib.contextmanager
def _watch_steps() -> Iterator[_Steps]:
    steps, launch, wait = _Steps(), Runner.launch, LaunchedStep.wait

    def watched_launch(runner: Runner, step: Any) -> LaunchedStep:
        steps.count += 1
        steps.mark(runner._stream)
        launched = launch(runner, step)
        steps.mark(runner._stream)
        return launched

    def watched_wait(launched: LaunchedStep) -> list[int]:
        start = time.perf_counter()
        tokens = wait(launched)
        steps.waited += time.perf_counter() - start
        return tokens

    with (
        mock.patch.object(Runner, "launch", watched_launch),
        mock.patch.object(LaunchedStep, "wait", watched_wait),
    ):
        yield steps
