"""Measure vLLM, with its default settings."""

import time
from pathlib import Path
from typing import Any

import vllm

from bench.engine.workloads import LIMITS, TEMPERATURE, Workload

VERSION = vllm.__version__


def start(folder: Path, options: dict[str, Any]) -> Any:
    return vllm.LLM(str(folder), **{"load_format": "dummy"} | LIMITS | options)


def params(length: int) -> Any:
    return vllm.SamplingParams(temperature=TEMPERATURE, ignore_eos=True, max_tokens=length)


def offline(llm: Any, workload: Workload) -> dict[str, Any]:
    """One `generate` call, from token ids to text, that starts with an empty prefix cache."""
    if not llm.reset_prefix_cache():
        raise RuntimeError("vLLM did not empty its prefix cache")
    prompts = [{"prompt_token_ids": prompt} for prompt in workload.prompts]
    all_params = [params(length) for length in workload.output_lens]
    start = time.perf_counter()
    outputs = llm.generate(prompts, all_params, use_tqdm=False)
    return workload.rate(outputs, time.perf_counter() - start)
