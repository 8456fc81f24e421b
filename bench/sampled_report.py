"""The plot and the tables of docs/sampled-decode.md, from the benchmarks' JSON. Needs no GPU."""

import argparse
import json
import re
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from bench.kernels.report import TIMES, Json, _markdown

FORMAT = 1
ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "sampled-decode.md"
PERPLEXITY = ROOT / "bench" / "results" / "sampled-perplexity.json"
MARKED_BLOCK = re.compile(r"(<!-- sampled: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
PAPER = [("prop", 128), ("flash", 2048)]
STYLES = {"prop": ("#2a7ab9", 7), "flash": ("#d9822b", -14)}  # a colour, and how far up labels are


def load(path: Path) -> Json:
    record = json.loads(path.read_text())
    if record.get("format") != FORMAT:
        raise ValueError(f"{path} has format {record.get('format')}, not {FORMAT}")
    return record


def plot(record: Json, path: Path) -> None:
    """Speed against error on the first case, with a panel for each kind of attention."""
    name = record["cases"][0]["name"]
    cases = [case for case in record["cases"] if case["name"] == name]
    figure = Figure(figsize=(9, 4), layout="constrained")
    figure.suptitle(f"Sampled decode of {_label(name)} keys by samples a head, {record['card']}")
    panels = figure.subplots(1, len(cases), sharey=True, squeeze=False)[0]
    for axes, case in zip(panels, cases, strict=True):
        for method, (colour, rise) in STYLES.items():
            results = [each for each in case["results"] if each["method"] == method]
            points = [(each["error"], case["exact_us"] / each["us"]) for each in results]
            axes.plot(*zip(*points, strict=True), "o-", color=colour, label=method)
            for each, point in zip(results, points, strict=True):
                style = {"textcoords": "offset points", "ha": "center", "color": colour}
                axes.annotate(f"{each['samples']:,}", point, (0, rise), fontsize=8, **style)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(xscale="log", xlabel="relative error", title=f"{case['attention']} attention")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.xaxis.set_major_formatter("{x:g}")
        axes.margins(0.08)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("speed over exact decode")
    panels[0].legend(frameon=False, loc="upper left")
    figure.savefig(path, dpi=100)


def speed_table(record: Json) -> str:
    rows = [["Rows and keys", "Attention", "Exact, µs"]]
    for method, num_samples in PAPER:
        rows[0] += [f"`{method}` {num_samples:,}, µs", "speed", "error"]
    for case in record["cases"]:
        rows.append([_label(case["name"]), case["attention"], f"{case['exact_us']:.1f}"])
        by_budget = {(each["method"], each["samples"]): each for each in case["results"]}
        for result in map(by_budget.__getitem__, PAPER):
            speed = case["exact_us"] / result["us"]
            rows[-1] += [f"{result['us']:.1f}", f"{speed:.2f}{TIMES}", f"{result['error']:.2f}"]
    versions = " and ".join(f"{name} {version}" for name, version in record["versions"].items())
    return f"{_markdown(rows)}\n\nMeasured in one run on an {record['card']}, with {versions}."


def perplexity_table(record: Json) -> str:
    rows = [["Attention", "Perplexity", "Divergence", "Error"]]
    for each in record["results"]:
        name = f"`{each['method']}` {each['samples']:,}" if each["samples"] else each["method"]
        figures = each["perplexity"], each["divergence"], each["error"]
        rows.append([name, *map(format, figures, (".2f", ".4f", ".2f"))])
    return _markdown(rows)


def _label(name: str) -> str:
    return name.replace(" x ", f" {TIMES} ")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.sampled_report", description=__doc__)
    parser.add_argument("results", type=Path, help="bench.sampled's JSON; the plot goes beside it")
    path = parser.parse_args().results
    record = load(path)
    plot(record, path.with_suffix(".png"))
    tables = {"speed": speed_table(record), "perplexity": perplexity_table(load(PERPLEXITY))}
    page = PAGE.read_text(encoding="utf-8")
    page = MARKED_BLOCK.sub(lambda match: f"{match[1]}{tables[match[2]]}\n{match[3]}", page)
    PAGE.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
