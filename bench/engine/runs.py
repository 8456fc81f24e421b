"""All cases of one engine on one model. Imports wait, since they are part of start-up."""

import argparse
import gc
import os
import time
from pathlib import Path
from typing import Any

from bench.engine import models, workloads

CASES = [*workloads.OFFLINE, "online", "shared"]
ONLINE_RATES = {"Qwen3-0.6B": 100, "Qwen3-8B": 25, "tiny": 100}  # requests a second
ONLINE_SECONDS = 3
SHARED_MODELS = ("Qwen3-8B", "tiny")

Json = dict[str, Any]


def run_pagedkv(name: str, folder: Path, args: argparse.Namespace, born: float) -> Json:
    """`born` is when the process was started."""
    from bench.engine import ours

    llm = ours.start(folder, models.options(name) | args.options)
    llm.generate("hello", ours.params(1), use_tqdm=False)
    results: Json = {"first_token_s": time.time() - born}
    machine = _describe_machine()  # before the cases heat the card, which would lower its ceilings
    ours.offline(llm, workloads.warm_up().scaled(args.scale))
    for case, workload in _offline_cases(args).items():
        results[case] = ours.offline(llm, workload)
        if machine and models.has_floor(name):
            floor = workloads.floor_seconds(workload, models.CONFIGS[name], machine)
            results[case]["share_of_floor"] = floor / results[case]["seconds"]
    if "online" in args.cases and name in ONLINE_RATES:
        rate = ONLINE_RATES[name]
        arrivals = workloads.online(rate, ONLINE_SECONDS * args.scale)
        results["online"] = {"requests_per_s": rate, **ours.online(llm, *arrivals)}
    results["kv_cache_tokens"] = llm.stats().num_blocks * llm.stats().block_size
    results["peak_gib"] = _peak_gib()
    if "shared" in args.cases and name in SHARED_MODELS:
        workload = workloads.shared().scaled(args.scale)
        results["shared"] = ours.offline(llm, workload)
        llm.shutdown()
        llm = ours.start(folder, args.options | {"share_prefixes": False})
        ours.offline(llm, workloads.warm_up().scaled(args.scale))
        results["unshared"] = ours.offline(llm, workload)
    llm.shutdown()
    return results | ({"machine": machine} if machine else {})


def run_route(name: str, folder: Path, args: argparse.Namespace, born: float) -> Json:
    """pagedkv in transformers' code, for a model that it would run in its own decoder."""
    return run_pagedkv(name, folder, _offline_with(args, model_impl="transformers"), born)


def run_deterministic(name: str, folder: Path, args: argparse.Namespace, born: float) -> Json:
    return run_pagedkv(name, folder, _offline_with(args, deterministic=True), born)


def run_vllm(name: str, folder: Path, args: argparse.Namespace, born: float) -> Json:
    from bench.engine import peer

    llm = peer.start(folder, models.peer_options(name) | args.peer_options)
    llm.generate("hello", peer.params(1), use_tqdm=False)
    results: Json = {"version": peer.VERSION, "first_token_s": time.time() - born}
    peer.offline(llm, workloads.warm_up().scaled(args.scale))
    for case, workload in _offline_cases(args).items():
        results[case] = peer.offline(llm, workload)
    llm.llm_engine.engine_core.shutdown()  # its own process, which holds the card's memory
    return results


def run_vllm_invariant(name: str, folder: Path, args: argparse.Namespace, born: float) -> Json:
    os.environ["VLLM_BATCH_INVARIANT"] = "1"  # each run has a process of its own
    return run_vllm(name, folder, args, born)


ENGINES = {
    "pagedkv": run_pagedkv,
    "pagedkv-transformers": run_route,
    "pagedkv-deterministic": run_deterministic,
    "vllm": run_vllm,
    "vllm-invariant": run_vllm_invariant,
}


def _offline_with(args: argparse.Namespace, **options: Any) -> argparse.Namespace:
    changes = {"options": args.options | options, "cases": list(_offline_cases(args))}
    return argparse.Namespace(**vars(args) | changes)


def _offline_cases(args: argparse.Namespace) -> dict[str, workloads.Workload]:
    chosen = {case: make for case, make in workloads.OFFLINE.items() if case in args.cases}
    return {case: make().scaled(args.scale) for case, make in chosen.items()}


def _describe_machine() -> Json | None:
    import torch

    if not torch.cuda.is_available():
        return None
    from bench.kernels import machine

    facts = machine.describe()
    _forget_memory()
    return facts


def _forget_memory() -> None:
    """Keep what ran before out of the peak."""
    import torch

    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def _peak_gib() -> float:
    import torch

    return torch.cuda.max_memory_reserved() / 2**30
