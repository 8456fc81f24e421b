"""Sampled decode's speed and error beside exact decode, on flat and on peaked attention.

python -m bench.sampled                      # needs a GPU; writes JSON to bench/results/
python -m bench.sampled_report RESULTS.json  # draws the plot and fills docs/sampled-decode.md
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor

from pagedkv.attention import sampled_decode
from pagedkv.tuning import calls, timing
from pagedkv.tuning.cases import Case
from pagedkv.tuning.inputs import TOLERANCE, Inputs

FORMAT = 1
RESULTS = Path(__file__).parent / "results"
SCORE_DEVIATIONS = {"flat": 1, "peaked": 4}  # q is multiplied by these
PAPER = [("prop", 128), ("flash", 2048)]
BUDGETS = [("prop", 2**n) for n in range(5, 12)] + [("flash", 2**n) for n in range(8, 14)]
CASES = [
    (Case(32, 8, 128, (32768,) * 8), BUDGETS),
    (Case(32, 8, 128, (32768,) * 8, kv_dtype=torch.float8_e4m3fn), PAPER),
    (Case(32, 8, 128, (32768,)), PAPER),
    (Case(32, 8, 128, (8192,)), PAPER),
    (Case(32, 8, 128, (4096,) * 64), PAPER),
]
NUM_SEEDS = 4


def sampled(inputs: Inputs, method: str, num_samples: int, layer: int = 0) -> calls.Attend:
    rows = inputs.block_tables, inputs.seq_lens
    seeds = torch.arange(len(inputs.q), device=inputs.q.device)
    return lambda k, v: sampled_decode(
        inputs.q, k, v, *rows, num_samples=num_samples, seeds=seeds, layer=layer, method=method
    )


def mean_error(inputs: Inputs, outs: list[Tensor]) -> float:
    """Of each head's output vector, relative to that of attention in float32."""
    differences = torch.stack(outs).float() - inputs.expected
    return float((differences.norm(dim=-1) / inputs.expected.norm(dim=-1)).mean())


def measure(case: Case, budgets: list[tuple[str, int]], attention: str) -> dict[str, Any]:
    inputs = Inputs(case)
    inputs.q *= SCORE_DEVIATIONS[attention]
    exact = calls.decode(inputs)
    if (error := inputs.error(exact(*inputs.caches[0]))) > TOLERANCE:
        raise RuntimeError(f"exact decode is off by {error:.3f}, so it is no baseline")
    contestants = [exact, *(sampled(inputs, *budget) for budget in budgets)]
    graphs = {n: timing.CallGraph(inputs.calls(each)) for n, each in enumerate(contestants)}
    exact_time, *times = map(statistics.median, timing.time_graphs(graphs, rounds=8).values())
    results = []
    for (method, num_samples), time in zip(budgets, times, strict=True):
        draws = (sampled(inputs, method, num_samples, layer) for layer in range(NUM_SEEDS))
        error = mean_error(inputs, [attend(*inputs.caches[0]) for attend in draws])
        results.append(
            {
                "method": method,
                "samples": num_samples,
                "us": round(time, 2),
                "error": round(error, 4),
            }
        )
    cache = "" if case.kv_dtype is None else ", fp8"
    return {
        "name": f"{case.batch_size} x {case.seq_lens[0]}{cache}",
        "attention": attention,
        "exact_us": round(exact_time, 2),
        "results": results,
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.sampled", description=__doc__)
    parser.add_argument("--output", type=Path, default=RESULTS, help="a folder")
    folder = parser.parse_args().output
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    card = torch.cuda.get_device_name()
    record = {
        "format": FORMAT,
        "card": card,
        "versions": {"torch": str(torch.__version__), "Triton": triton.__version__},
        "cases": [measure(*case, attention) for case in CASES for attention in SCORE_DEVIATIONS],
    }
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"sampled-{'-'.join(card.lower().split())}.json"
    path.write_text(json.dumps(record, indent=1) + "\n")
    print(path)


if __name__ == "__main__":
    main()
