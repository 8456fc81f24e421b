"""Run the whole-engine cases, and write the results as JSON. See docs/benchmarks.md.

python -m bench.engine
python -m bench.engine --models Qwen3-0.6B --engines pagedkv --cases batch
python -m bench.engine --models Qwen3-8B --engines pagedkv pagedkv-transformers
"""

import argparse
import importlib.util
import itertools
import json
import multiprocessing
import re
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from bench.engine import models
from bench.engine.report import DEFAULTS, FORMAT
from bench.engine.runs import CASES, ENGINES

RESULTS = Path(__file__).parents[1] / "results"
MODELS = Path(__file__).parents[2] / "build" / "models"  # vLLM's compile cache goes by the path
PUBLISHED = [name for name in models.CONFIGS if name != "tiny"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench.engine", description=__doc__.split("\n")[0])
    add = parser.add_argument
    add("--models", nargs="+", choices=models.CONFIGS, default=PUBLISHED)
    add("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    add("--cases", nargs="+", choices=CASES, default=CASES)
    add("--options", type=json.loads, default={}, help="pagedkv's engine options, as JSON")
    add("--peer-options", type=json.loads, default={}, help="vLLM's, likewise")
    add("--scale", type=float, default=1, help="the share of requests and of their tokens to keep")
    add("--output", type=Path, help="by default a file in bench/results, named for the card")
    args = parser.parse_args()
    if {"vllm", "vllm-invariant"} & {*args.engines} and importlib.util.find_spec("vllm") is None:
        parser.error("vLLM is not installed: install it, or pass --engines pagedkv")
    return args


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    return round(value, 3) if isinstance(value, float) else value


def _default_output(runs: list[dict[str, Any]]) -> Path:
    card = next((run["machine"]["card"] for run in runs if "machine" in run), "unknown")
    return RESULTS / f"engine-{re.sub('[^a-z0-9]+', '-', card.lower())}.json"


def main() -> None:
    args = parse_arguments()
    runs: list[dict[str, Any]] = []
    failed = []
    settings = {name: vars(args)[name] for name in DEFAULTS}
    record = {"format": FORMAT, **settings, "runs": runs}
    for name, engine in itertools.product(args.models, args.engines):
        if engine not in ("pagedkv", "vllm") and not models.has_decoder(name):
            continue  # "pagedkv" runs it in transformers' code, and modes are compared on Qwen3
        folder = MODELS / name
        models.write_folder(name, folder)
        # A process for each run, so that start-up is timed from nothing.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            outcome = process.submit(ENGINES[engine], name, folder, args, time.time())
        if error := outcome.exception():  # the other runs are still worth having
            traceback.print_exception(error)
            failed.append(f"{engine} on {name}")
            continue
        runs.append({"engine": engine, "model": name, **_rounded(outcome.result())})
        print(json.dumps(runs[-1]), flush=True)
        output = args.output or _default_output(runs)
        output.write_text(json.dumps(record, indent=1) + "\n")
    if failed:
        raise SystemExit(f"These runs failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
