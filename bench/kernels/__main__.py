"""Time pagedkv's attention kernels beside whichever peers import."""

import argparse
import gc
import json
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from bench.kernels import report
from bench.kernels.measure import Result, measure
from bench.kernels.precompile import precompile
from bench.kernels.suites import SUITES, Suite, select

RESULTS = Path(__file__).parents[1] / "results"


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    try:
        suites = select(args.suites, cases=args.cases, contestants=args.only)
    except ValueError as error:
        parser.error(str(error))
    if args.list:
        for name, suite in suites.items():
            print(name, *(case.name for case in suite.cases), sep="\n  ")
        return 0
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a GPU")
    if not args.build_peers:
        os.environ["FLASHINFER_DISABLE_JIT"] = "1"
    if args.compile:
        faults = precompile(suites, args.compile)
    else:
        partial = bool(args.suites or args.cases or args.only)
        faults = run(suites, args.out or _default_path(partial))
    for fault in faults:
        print("FAILED", fault, file=sys.stderr)
    return 1 if faults else 0


def run(suites: Mapping[str, Suite], path: Path) -> list[str]:
    """Measure, print and save the suites. Returns what went wrong."""
    from bench.kernels import machine, plot  # these need Triton and matplotlib

    path.parent.mkdir(parents=True, exist_ok=True)
    record: dict[str, Any] = {"format": report.FORMAT, **machine.describe(), "suites": {}}
    print(report.machine_summary(record))
    for name, suite in suites.items():
        cases: list[dict[str, Any]] = []
        record["suites"][name] = {"bound": suite.bound, "cases": cases}
        for case in suite.cases:
            results = measure(case, suite.contestants, on_host=suite.bound == "host")
            _release_memory()
            work = {"bytes": case.num_bytes, "flops": case.num_flops}
            cases.append({"name": case.name, **work, "results": results})
            path.write_text(json.dumps(record) + "\n")  # so that a run cut short loses nothing
            print(f"{name}: {case.name}:", *map(_progress, results), sep="  ", file=sys.stderr)
    for name in suites:
        print(f"\n## {name}\n\n{report.table(record, name)}")
    plot.save(record, path.with_suffix(".png"))
    return report.failures(record)


def _release_memory() -> None:
    gc.collect()  # a caught exception's frames can hold a case's tensors
    gc.freeze()  # so that the next collection is quick
    torch.cuda.empty_cache()  # of the graphs' private pools, which nothing else can reuse


def _progress(result: Result) -> str:
    return f"{result['name']} {result.get('us', 'FAILED' if 'failed' in result else '-')}"


def _default_path(partial: bool) -> Path:
    card = re.sub(r"\W+", "-", torch.cuda.get_device_name().lower())
    return RESULTS / f"kernels-{'partial' if partial else card}.json"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench.kernels", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} (default: all)")
    add("--cases", nargs="+", default=[], metavar="TEXT", help="parts of names, as in 64x4096")
    add("--only", nargs="+", default=[], metavar="NAME", help="contestants, or ours, or peers")
    add("--out", type=Path, help="the JSON file; the plot goes beside it (default: bench/results)")
    add("--list", action="store_true", help="print the selected cases and stop")
    add("--compile", type=int, metavar="N", help="only compile our kernels, in N processes")
    add("--build-peers", action="store_true", help="let FlashInfer compile, which takes minutes")
    return parser


if __name__ == "__main__":
    sys.exit(main())
