"""What the host tier gains and costs, and what sleep gives back. See docs/kv-reuse.md.

python -m bench.tiers
python -m bench.tiers --cases first-token sleep
"""

import argparse
import importlib.util
import itertools
import json
import multiprocessing
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from bench.engine import models, ours, workloads
from bench.engine.__main__ import MODELS
from pagedkv import LLM, SamplingParams

FORMAT = 1
GIB = 2**30
CASES = ("first-token", "batch", "conversations", "sleep")
LONG_PROMPT = 32_000
NUM_CONVERSATIONS, NUM_TURNS = 32, 8
QUESTION = ANSWER = 64  # tokens in each turn
OVERFILL = 1.5  # all conversations at their end, against the pool

Json = dict[str, Any]


def first_token(llm: LLM, scale: float) -> Json:
    """Long prompts take turns, so that each has wholly left the pool when it comes again."""
    length, rng, stats = int(scale * LONG_PROMPT), random.Random(0), llm.stats()
    prompts = [_ids(rng, length) for _ in range(stats.num_blocks * stats.block_size // length + 2)]
    params = SamplingParams(temperature=0, max_tokens=1, logprobs=5)

    def timed(prompt: list[int]) -> tuple[float, Any]:
        start = time.perf_counter()
        [output] = llm.generate(prompt, params, use_tqdm=False)
        return 1000 * (time.perf_counter() - start), output

    llm.reset_prefix_cache()
    computed, near = zip(*((timed(prompt), timed(prompt)) for prompt in prompts), strict=True)
    # In the first round, the blocks that make room are still on their way down.
    busy, far = ([timed(prompt) for prompt in prompts] for _ in range(2))
    pairs = [(a, b) for (_, a), (_, b) in zip(near * 2, busy + far, strict=True)]
    if any(b.num_host_cached_tokens != a.num_cached_tokens for a, b in pairs):
        raise RuntimeError("a hit did not come wholly from the host: raise --host-gib")
    times = {
        "computed_ms": computed,
        "pool_hit_ms": near,
        "host_hit_ms": far,
        "host_hit_beside_saves_ms": busy,
    }
    results = {name: statistics.median(ms for ms, _ in each) for name, each in times.items()}
    return results | {
        "times_sooner": results["computed_ms"] / results["host_hit_ms"],
        "same_bits": all(a.outputs == b.outputs for a, b in pairs),
        **_neighbour_gaps(llm, prompts[0]),
    }


def _neighbour_gaps(llm: LLM, prompt: list[int]) -> Json:
    """The longest wait between a stream's tokens, alone and while `prompt` comes from the host."""
    engine = llm.llm_engine

    def longest_gap(until: Callable[[int], bool]) -> float:
        times = [time.perf_counter()]
        while not until(len(times)):
            if engine.step():
                times.append(time.perf_counter())
        return 1000 * max((b - a for a, b in itertools.pairwise(times)), default=0)

    engine.add_request("stream", [1], ours.params(1000))
    longest_gap(lambda count: count > 5)
    alone = longest_gap(lambda count: count > 20)
    engine.add_request("long", prompt, ours.params(1))
    beside = longest_gap(lambda _: not engine.stats().num_waiting)
    engine.abort_request(["stream", "long"])
    return {"gap_alone_ms": alone, "gap_beside_a_load_ms": beside}


def batch(llm: LLM, scale: float) -> Json:
    """The engine benchmark's case on an empty pool, and again with other tokens, which evicts."""
    workload = workloads.batch().scaled(scale)
    params, results = [ours.params(length) for length in workload.output_lens], {}
    llm.reset_prefix_cache()
    for shift, name in enumerate(["tokens_per_s", "evicting_tokens_per_s"]):
        prompts = [[token + shift for token in prompt] for prompt in workload.prompts]
        start = time.perf_counter()
        outputs = llm.generate(prompts, params, use_tqdm=False)
        results[name] = workload.rate(outputs, time.perf_counter() - start)["tokens_per_s"]
    return results | {"blocks_in_host": llm.stats().num_used_host_blocks}


def conversations(llm: Any, params: Callable[[int], Any], pool_tokens: int, scale: float) -> Json:
    """Every conversation takes a turn in each call. The first call computes all the documents."""
    rng, seconds, num_cached = random.Random(1), [], 0
    question, answer = (max(1, int(scale * count)) for count in (QUESTION, ANSWER))
    document = int(OVERFILL * pool_tokens) // NUM_CONVERSATIONS - NUM_TURNS * (question + answer)
    if document < 0:
        raise ValueError("the pool is too small for the turns: raise --pool-gib")
    histories = [_ids(rng, document) for _ in range(NUM_CONVERSATIONS)]
    for _ in range(NUM_TURNS):
        prompts = [{"prompt_token_ids": history + _ids(rng, question)} for history in histories]
        start = time.perf_counter()
        outputs = llm.generate(prompts, params(answer), use_tqdm=False)
        seconds.append(time.perf_counter() - start)
        histories = [[*each.prompt_token_ids, *each.outputs[0].token_ids] for each in outputs]
        num_cached += sum(each.num_cached_tokens or 0 for each in outputs)
    return {
        "tokens_per_s": NUM_TURNS * NUM_CONVERSATIONS * answer / sum(seconds),
        "seconds_by_turn": seconds,
        "num_cached_tokens": num_cached,
    }


def sleep(llm: LLM, used_before: int) -> Json:
    """The driver says what is in use, so this counts what torch does not see as well."""
    params = SamplingParams(temperature=0, max_tokens=8, logprobs=0)
    expected, results = llm.generate([1, 2, 3], params, use_tqdm=False)[0].outputs, {}
    for level in 1, 2:
        awake, start = _used_bytes(), time.perf_counter()
        llm.sleep(level=level)
        asleep, middle = _used_bytes(), time.perf_counter()
        llm.wake_up()
        outputs = llm.generate([1, 2, 3], params, use_tqdm=False)[0].outputs
        results[f"level {level}"] = {
            "sleep_s": middle - start,
            "wake_up_and_answer_s": time.perf_counter() - middle,
            "engine_gib": (awake - used_before) / GIB,
            "share_freed": (awake - asleep) / (awake - used_before) if awake else None,
            "same_bits": outputs == expected,
        }
    return results


def run_pagedkv(args: argparse.Namespace, options: Json, cases: list[str]) -> Json:
    used_before = _used_bytes()
    llm = ours.start(MODELS / args.model, options | args.options)
    ours.offline(llm, workloads.warm_up().scaled(args.scale))
    measures = {
        "first-token": lambda: first_token(llm, args.scale),
        "batch": lambda: batch(llm, args.scale),
        "conversations": lambda: conversations(llm, ours.params, _pool_tokens(args), args.scale),
        "sleep": lambda: sleep(llm, used_before),
    }
    results = {case: measures[case]() for case in cases}
    llm.shutdown()
    return results | {"card": torch.cuda.get_device_name() if used_before else "cpu"}


def run_vllm(args: argparse.Namespace, options: Json, cases: list[str]) -> Json:
    from bench.engine import peer

    llm = peer.start(MODELS / args.model, options | args.peer_options)
    warm_up = [{"prompt_token_ids": prompt} for prompt in workloads.warm_up().prompts]
    llm.generate(warm_up, peer.params(4), use_tqdm=False)
    results = conversations(llm, peer.params, _pool_tokens(args), args.scale)
    llm.llm_engine.engine_core.shutdown()  # its own process, which holds the card's memory
    return {"version": peer.VERSION, "conversations": results}


def _ids(rng: random.Random, count: int) -> list[int]:
    return rng.choices(range(10_000), k=count)


def _pool_tokens(args: argparse.Namespace) -> int:
    config = models.CONFIGS[args.model]
    values = 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
    return int(args.pool_gib * GIB) // (values * (2 if torch.cuda.is_available() else 4))


def _used_bytes() -> int:
    if not torch.cuda.is_available():
        return 0
    free, total = torch.cuda.mem_get_info()
    return total - free


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench.tiers", description=__doc__.split("\n")[0])
    add = parser.add_argument
    add("--model", choices=models.CONFIGS, default="Qwen3-8B")
    add("--engines", nargs="+", choices=["pagedkv", "vllm"], default=["pagedkv", "vllm"])
    add("--cases", nargs="+", choices=CASES, default=CASES)
    add("--pool-gib", type=float, default=16, help="for first-token and conversations")
    add("--host-gib", type=float, default=32)
    add("--options", type=json.loads, default={}, help="pagedkv's engine options, as JSON")
    add("--peer-options", type=json.loads, default={}, help="vLLM's, likewise")
    add("--scale", type=float, default=1, help="the share of requests and of their tokens to keep")
    add("--output", type=Path, help="write the results here as JSON")
    args = parser.parse_args()
    needs_vllm = "vllm" in args.engines and "conversations" in args.cases
    if needs_vllm and importlib.util.find_spec("vllm") is None:
        parser.error("vLLM is not installed: install it, or pass --engines pagedkv")
    return args


def main() -> None:
    args, runs = parse_arguments(), []
    pool = {"kv_cache_memory_bytes": int(args.pool_gib * GIB)}
    host = {"kv_offloading_size": args.host_gib}
    models.write_folder(args.model, MODELS / args.model)
    for engine, run, options, all_cases in [
        ("pagedkv", run_pagedkv, pool | host, ["conversations", "first-token"]),
        ("pagedkv", run_pagedkv, pool, ["conversations"]),
        ("pagedkv", run_pagedkv, host, ["batch"]),
        ("pagedkv", run_pagedkv, {}, ["batch", "sleep"]),
        ("vllm", run_vllm, pool | host, ["conversations"]),
    ]:
        cases = [case for case in all_cases if case in args.cases]
        if not cases or engine not in args.engines:
            continue
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results = process.submit(run, args, options, cases).result()
        runs.append({"engine": engine, "options": options, **results})
        print(json.dumps(runs[-1]), flush=True)
        if args.output:
            settings = {name: vars(args)[name] for name in ("model", "scale", "options")}
            record = {"format": FORMAT, **settings, "peer_options": args.peer_options, "runs": runs}
            args.output.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
