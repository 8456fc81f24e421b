"""Markdown tables from the engine benchmark's JSON. Needs no GPU."""

import argparse
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bench.engine.workloads import OFFLINE
from bench.kernels.report import TIMES, _markdown, machine_summary

FORMAT = 3
MARKED_BLOCK = re.compile(r"(<!-- engine: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
DEFAULTS = {"options": {}, "peer_options": {}, "scale": 1}
MISSING = "Not measured in this run."

Json = dict[str, Any]


def load(path: Path) -> Json:
    record = json.loads(path.read_text())
    if record.get("format") != FORMAT:
        raise ValueError(f"{path} has format {record.get('format')}, not {FORMAT}")
    return record


def machine(record: Json) -> str:
    described = _runs(record, "pagedkv", "machine")
    # A joined record may hold runs from other cards, and only ours describe theirs.
    cards = [machine_summary(run["machine"], "pagedkv ran") for run in described]
    lines = cards[:1] or ["Measured without a GPU."]
    lines += [f"vLLM is {run['version']}." for run in _runs(record, "vllm", "version")[:1]]
    changed = [
        f"{name} {record[name]}" for name, usual in DEFAULTS.items() if record[name] != usual
    ]
    if changed:
        lines.append(f"Not the defaults: {', '.join(changed)}.")
    return "\n".join(lines)


def offline(record: Json) -> str:
    rows = [["Case", "pagedkv", "vLLM", "ratio", "of the floor", "GPU busy", "host µs a step"]]
    for case in OFFLINE:
        peers = {run["model"]: run[case]["tokens_per_s"] for run in _runs(record, "vllm", case)}
        for run in _runs(record, "pagedkv", case):
            ours, theirs = run[case], peers.get(run["model"])
            rows.append(
                [
                    f"{run['model']}, {case}",
                    *_compared(ours["tokens_per_s"], theirs),
                    f"{ours['share_of_floor']:.0%}" if "share_of_floor" in ours else "",
                    f"{ours['gpu_busy_share']:.1%}",
                    f"{ours['host_us_per_step']:,.0f}",
                ]
            )
    return _table(rows)


def route(record: Json) -> str:
    rows = [["Case", "transformers' code", "our decoder", "ratio"]]
    for case in OFFLINE:
        own = {run["model"]: run[case]["tokens_per_s"] for run in _runs(record, "pagedkv", case)}
        for run in _runs(record, "pagedkv-transformers", case):
            figures = _compared(run[case]["tokens_per_s"], own.get(run["model"]))
            rows.append([f"{run['model']}, {case}", *figures])
    return _table(rows)


def deterministic(record: Json) -> str:
    rows = [["Case", "deterministic", "of the default", "vLLM, invariant", "of its default"]]
    for case in OFFLINE:
        rates = {
            (run["engine"], run["model"]): run[case]["tokens_per_s"]
            for run in record["runs"]
            if case in run
        }
        for run in _runs(record, "pagedkv-deterministic", case):
            rows.append([f"{run['model']}, {case}"])
            for mode, default in ("pagedkv-deterministic", "pagedkv"), ("vllm-invariant", "vllm"):
                rate, usual = (rates.get((engine, run["model"])) for engine in (mode, default))
                rows[-1].append(f"{rate:,.0f}" if rate else "not run")
                rows[-1].append(f"{rate / usual:.0%}" if rate and usual else "")
    filled = [column for column in zip(*rows, strict=True) if any(column[1:])]
    return _table([list(row) for row in zip(*filled, strict=True)])


def online(record: Json) -> str:
    rows = [["Model", "requests/s", "first token p50", "p99", "between tokens p50", "p99"]]
    for run in _runs(record, "pagedkv", "online"):
        case = run["online"]
        times = [*case["first_token_ms"].values(), *case["between_tokens_ms"].values()]
        rows.append([run["model"], str(case["requests_per_s"]), *(f"{ms:.1f} ms" for ms in times)])
    return _table(rows)


def shared(record: Json) -> str:
    rows = [["Model", "default", "`share_prefixes=False`", "speed-up"]]
    for run in _runs(record, "pagedkv", "unshared"):
        on, off = run["shared"]["seconds"], run["unshared"]["seconds"]
        rows.append([run["model"], f"{on:.2f} s", f"{off:.2f} s", f"{off / on:.2f}{TIMES}"])
    return _table(rows)


def resources(record: Json) -> str:
    rows = [["Engine", "first token", "peak memory", "tokens in the pool"]]
    for run in record["runs"]:
        rows.append(
            [
                f"{run['engine']}, {run['model']}",
                f"{run['first_token_s']:.1f} s" if "first_token_s" in run else "",
                f"{run['peak_gib']:.1f} GiB" if "peak_gib" in run else "",
                f"{run['kv_cache_tokens']:,}" if "kv_cache_tokens" in run else "",
            ]
        )
    return _table([row for row in rows if any(row[1:])])


BLOCKS: dict[str, Callable[[Json], str]] = {
    block.__name__: block
    for block in (machine, offline, route, deterministic, online, shared, resources)
}


def fill(page: str, record: Json) -> str:
    """Replace what stands between `<!-- engine: NAME -->` and `<!-- end -->` in a page."""
    return MARKED_BLOCK.sub(lambda match: f"{match[1]}{BLOCKS[match[2]](record)}\n{match[3]}", page)


def _compared(rate: float, other: float | None) -> list[str]:
    beside = [f"{other:,.0f}", f"{rate / other:.2f}{TIMES}"] if other else ["not run", ""]
    return [f"{rate:,.0f}", *beside]


def _runs(record: Json, engine: str, having: str) -> list[Json]:
    return [run for run in record["runs"] if run["engine"] == engine and having in run]


def _table(rows: list[list[str]]) -> str:
    return _markdown(rows) if len(rows) > 1 else MISSING


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.engine.report", description=__doc__)
    parser.add_argument("results", type=Path, help="a JSON file from python -m bench.engine")
    parser.add_argument("pages", type=Path, nargs="*", help="Markdown files to fill (or print)")
    args = parser.parse_args()
    record = load(args.results)
    for page in args.pages:
        page.write_text(fill(page.read_text(encoding="utf-8"), record), encoding="utf-8")
    if not args.pages:
        print("\n\n".join(block(record) for block in BLOCKS.values()))


if __name__ == "__main__":
    main()
