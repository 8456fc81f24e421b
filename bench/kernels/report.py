"""Markdown tables and a plot from the benchmark's JSON. Needs no GPU."""

import argparse
import json
import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

FORMAT = 1
TIMES = "\N{MULTIPLICATION SIGN}"
MARKED_BLOCK = re.compile(r"(<!-- kernels: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
SUMMARIES: dict[str, Callable[[list[float]], float]] = {
    "geometric mean": statistics.geometric_mean,
    "worst": min,
}

Json = dict[str, Any]


def load(path: Path) -> Json:
    record = json.loads(path.read_text())
    if record.get("format") != FORMAT:
        raise ValueError(f"{path} has format {record.get('format')}, not {FORMAT}")
    return record


def best_time(case: Json, **wanted: str) -> float | None:
    """The least microseconds among the results with this `name` or `role`."""
    times = [each["us"] for each in case["results"] if "us" in each and _has(each, wanted)]
    return min(times, default=None)


def speedup(case: Json, **wanted: str) -> float | None:
    """How many times as fast pagedkv is as the best of the results with this `name` or `role`."""
    ours, theirs = best_time(case, role="ours"), best_time(case, **wanted)
    return theirs / ours if ours and theirs else None


def failures(record: Json) -> list[str]:
    return [
        f"{result['name']} on {name}, {case['name']}: {result['failed']}"
        for name, suite in record["suites"].items()
        for case in suite["cases"]
        for result in case["results"]
        if "failed" in result
    ]


def machine_summary(record: Json, opening: str = "Measured in one run") -> str:
    versions = ", ".join(f"{name} {version}" for name, version in record["versions"].items())
    return (
        f"{opening} on an {record['card']}, which read {record['read_tb_per_s']:.2f} TB/s"
        f" and multiplied large bf16 matrices at {record['matmul_tflop_per_s']:.0f} TFLOP/s.\n"
        f"Versions: {versions}."
    )


def table(record: Json, name: str) -> str:
    """A row of microseconds for each case, then pagedkv's speed relative to each column."""
    bound, cases = record["suites"][name]["bound"], record["suites"][name]["cases"]
    results = [result for case in cases for result in case["results"] if "skipped" not in result]
    names = list(dict.fromkeys(result["name"] for result in results))
    rates = [_rates(record, bound, case) for case in cases]
    rows = [["Case, in µs", *names, *rates[0], "vs best peer"]]
    for case, rate in zip(cases, rates, strict=True):
        times = [_time_cell(case, name) for name in names]
        ratio = _ratio_cell(speedup(case, role="peer"))
        rows.append([case["name"].replace(" x ", f" {TIMES} "), *times, *rate.values(), ratio])
    # A call without an output, such as a plan's update, is no rival to compare with.
    rivals = {each["name"] for each in results if each["role"] != "ours" and each.get("error")}
    columns = [[speedup(case, name=name) for case in cases if name in rivals] for name in names]
    columns += [[] for _ in rates[0]] + [[speedup(case, role="peer") for case in cases]]
    known = [[ratio for ratio in column if ratio] for column in columns]
    if len(cases) > 1 and any(known):
        for label, summarize in SUMMARIES.items():
            cells = [_ratio_cell(summarize(column) if column else None) for column in known]
            rows.append([f"*pagedkv's speed, {label}*", *cells])
    return _markdown(rows)


def fill(page: str, record: Json) -> str:
    """Replace what stands between `<!-- kernels: NAME -->` and `<!-- end -->` in a page."""

    def block(name: str) -> str:
        if name == "machine":
            return machine_summary(record)
        # An older table must not stay under a newer run's description.
        return table(record, name) if name in record["suites"] else "Not measured in this run."

    return MARKED_BLOCK.sub(lambda match: f"{match[1]}{block(match[2])}\n{match[3]}", page)


def _has(result: Json, wanted: dict[str, str]) -> bool:
    return wanted.items() <= result.items()


def _rates(record: Json, bound: str, case: Json) -> dict[str, str]:
    time = best_time(case, role="ours")
    if bound == "arithmetic":
        return {"TFLOP/s": f"{case['flops'] / time / 1e6:.0f}" if time else ""}
    if bound == "memory":
        rate = case["bytes"] / time / 1e6 if time else None
        share = f"{rate / record['read_tb_per_s']:.0%}" if rate else ""
        return {"TB/s": f"{rate:.2f}" if rate else "", "of ceiling": share}
    return {}


def _time_cell(case: Json, name: str) -> str:
    if time := best_time(case, name=name):
        return f"{time:,.1f}"
    failed = any("failed" in each for each in case["results"] if each["name"] == name)
    return "failed" if failed else ""


def _ratio_cell(ratio: float | None) -> str:
    return f"{ratio:.2f}{TIMES}" if ratio else ""


def _markdown(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]

    def line(cells: Iterable[str]) -> str:
        first, *others = zip(cells, widths, strict=True)
        padded = [first[0].ljust(first[1]), *(cell.rjust(width) for cell, width in others)]
        return f"| {' | '.join(padded)} |"

    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    return "\n".join(map(line, [rows[0], rule, *rows[1:]]))


def main() -> None:
    from bench.kernels import plot  # needs matplotlib

    parser = argparse.ArgumentParser(prog="python -m bench.kernels.report", description=__doc__)
    parser.add_argument("results", type=Path, help="a JSON file; the plot is drawn beside it")
    parser.add_argument("pages", type=Path, nargs="*", help="Markdown files to fill (or print)")
    args = parser.parse_args()
    record = load(args.results)
    plot.save(record, args.results.with_suffix(".png"))
    for page in args.pages:
        page.write_text(fill(page.read_text(encoding="utf-8"), record), encoding="utf-8")
    if not args.pages:
        print(machine_summary(record))
        for name in record["suites"]:
            print(f"\n## {name}\n\n{table(record, name)}")


if __name__ == "__main__":
    main()
