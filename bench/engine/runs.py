"""All cases of one engine on one model. Imports wait, since they are part of start-up."""

import argparse
import time
from pathlib import Path
from typing import Any

from bench.engine import models, workloads

OFFLINE = {"single": workloads.single, "batch": workloads.batch}
CASES = [*OFFLINE, "online", "shared"]
ONLINE_RATES = {"Qwen3-0.6B": 100, "Qwen3-8B": 25, "tiny": 100}  # requests a second
ONLINE_SECONDS = 3


def run_pagedkv(name: str, folder: Path, args: argparse.Namespace, born: float) -> dict[str, Any]:
    from bench.engine import ours
    from pagedkv import LLM

    llm = LLM(folder, load_format="dummy", **args.options)
    llm.generate("hello", ours.params(1), use_tqdm=False)
    results: dict[str, Any] = {"first_token_s": time.time() - born}
    ours.warm_up(llm, workloads.batch().scaled(args.scale))
    for case in OFFLINE:
        if case in args.cases:
            results[case] = ours.offline(llm, OFFLINE[case]().scaled(args.scale))
    if "online" in args.cases:
        rate = ONLINE_RATES[name]
        arrivals = workloads.online(rate, ONLINE_SECONDS * args.scale)
        results["online"] = {"requests_per_s": rate, **ours.online(llm, *arrivals)}
    if "shared" in args.cases:
        results["shared"] = ours.offline(llm, workloads.shared().scaled(args.scale))
    results["kv_cache_tokens"] = llm.stats().num_blocks * llm.stats().block_size
    results["peak_gib"] = _peak_gib()
    llm.shutdown()
    return results | _against_the_floor(results, name, args.scale)


def run_transformers(name: str, folder: Path, args: argparse.Namespace, _: float) -> dict[str, Any]:
    import torch

    from bench.engine import peer

    with peer.start(folder, "cuda" if torch.cuda.is_available() else "cpu") as manager:
        results: dict[str, Any] = {
            case: peer.offline(manager, make().scaled(args.scale), limit=args.peer_seconds)
            for case, make in OFFLINE.items()
            if case in args.cases
        }
    return results | {"peak_gib": _peak_gib()}


ENGINES = {"pagedkv": run_pagedkv, "transformers": run_transformers}


def _peak_gib() -> float:
    import torch

    return torch.cuda.max_memory_reserved() / 2**30


def _against_the_floor(results: dict[str, Any], name: str, scale: float) -> dict[str, Any]:
    """The card's ceilings in this process, and each offline case's share of what they allow."""
    import torch

    if not torch.cuda.is_available():
        return {}
    from bench.kernels import machine

    facts: dict[str, Any] = machine.describe()
    additions = {"machine": facts}
    for case in OFFLINE.keys() & results.keys():
        floor = workloads.floor_seconds(
            OFFLINE[case]().scaled(scale),
            models.CONFIGS[name],
            tb_per_s=facts["read_tb_per_s"],
            tflop_per_s=facts["matmul_tflop_per_s"],
        )
        additions[case] = results[case] | {"share_of_floor": floor / results[case]["seconds"]}
    return additions
