"""Check and time tensor parallel on the GPUs that there are.

python -m bench.tensor_parallel [check] [whole] [share] [--output results.json]

check   tiny models on 2, 4 and 8 ranks against one, and how soon a killed rank is noticed
whole   a step over real ranks, for every number of them that the model fits
share   a step of one rank's share on one card, and an estimate of the whole
"""

import argparse
import faulthandler
import gc
import json
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from bench.tensor_parallel import check, timing
from pagedkv import LLM, SamplingParams
from pagedkv.errors import RankLostError

SIZES = (2, 4, 8)
HANG_SECONDS = 900  # for one result
WEIGHT_BYTES = {"Llama-3-70B": 141e9, "Qwen3-8B": 16.4e9, "tiny": 0}
Results = Iterator[dict[str, Any]]


def run_check(args: argparse.Namespace, folder: Path) -> Results:
    """With one GPU two ranks share it, through gloo and without graphs."""
    options: dict[str, Any] = {"device": args.device}
    if not (sizes := _real_sizes(args)):
        sizes, options = [2], {"device": "cuda:0", "enforce_eager": True}
    for kind in check.MODELS:
        model = check.save_model(kind, folder)
        expected = check.run(model, **options)
        for size in sizes:
            error = check.compare(check.run(model, tensor_parallel_size=size, **options), expected)
            yield {"model": kind, "ranks": size, **options, "largest logprob error": error}
    yield {"seconds from a kill to the error": _kill_a_rank(folder / "dense", options)}


def run_whole(args: argparse.Namespace, folder: Path) -> Results:
    for name in [args.model] if args.model else ["Qwen3-8B", "Llama-3-70B"]:
        for size in [1, *sizes] if (sizes := _real_sizes(args)) else []:
            if _fits(name, size, args.device):
                with timing.engine(name, folder, args.device, tensor_parallel_size=size) as llm:
                    yield {"model": name, "ranks": size, "ms": timing.step_ms(llm)}


def run_share(args: argparse.Namespace, folder: Path) -> Results:
    name = args.model or "Llama-3-70B"
    for size in args.ranks or (4, 8):
        with timing.as_one_of(size, args.device), timing.engine(name, folder, args.device) as llm:
            share, added = timing.step_ms(llm), timing.collectives_ms(name, size)
        whole = {case: share[case] + added[case] for case in share}
        yield {"model": name, "ranks": size, "ms of one share": share, "estimated ms": whole}


def _real_sizes(args: argparse.Namespace) -> list[int]:
    most = torch.cuda.device_count() if args.device == "cuda" else max(SIZES)
    return [size for size in args.ranks or SIZES if size <= most]


def _fits(name: str, size: int, device: str) -> bool:
    if device != "cuda":
        return True
    return WEIGHT_BYTES[name] / size < 0.6 * torch.cuda.get_device_properties(0).total_memory


def _kill_a_rank(model: Path, options: dict[str, Any]) -> float:
    llm = LLM(model, tensor_parallel_size=2, **check.ENGINE, **options)
    victim, killed = llm.llm_engine._ranks._others.processes[1], []
    threading.Timer(1, lambda: (killed.append(time.monotonic()), victim.kill())).start()
    try:
        while True:
            llm.generate([[1, 2]], SamplingParams(max_tokens=99, ignore_eos=True), use_tqdm=False)
    except RankLostError:
        return time.monotonic() - killed[0]
    finally:
        llm.shutdown()


def main() -> None:
    parts = {"share": run_share, "check": run_check, "whole": run_whole}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all three")
    parser.add_argument("--ranks", type=int, nargs="+", help="only these numbers of ranks")
    parser.add_argument("--model", choices=list(timing.MODELS), help="time only this one")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--output", type=Path, help="write the results here as JSON")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"{min(unknown)!r} is not one of {', '.join(parts)}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU. To try it: --device cpu --model tiny --ranks 2")
    report: dict[str, Any] = {
        "format_version": 1,
        "card": torch.cuda.get_device_name() if args.device == "cuda" else "cpu",
        "num_gpus": torch.cuda.device_count(),
        "torch": str(torch.__version__),
        "assumed": {"collective_us": timing.COLLECTIVE_US, "link_gb_per_s": timing.LINK_GB_PER_S},
        "results": [],
    }
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
    for part in args.parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            for result in parts[part](args, Path(folder)):
                faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
                report["results"].append({"part": part, **result})
                print(json.dumps(report["results"][-1]), flush=True)
                if args.output:
                    args.output.write_text(json.dumps(report, indent=2) + "\n")
                gc.collect()


if __name__ == "__main__":
    main()
