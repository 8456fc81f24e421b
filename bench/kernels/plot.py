"""One bar for each case: pagedkv's speed relative to the best peer."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.kernels.report import TIMES, Json, speedup

INCHES_PER_BAR = 0.2
HEADING_BARS = 2  # the room that a suite's title and axis take
WIN, LOSS = "#2a7ab9", "#d9822b"


def save(record: Json, path: Path) -> None:
    """Draw the cases on which both pagedkv and a peer ran in a graph. Without any, draw nothing."""
    panels = {name: ratios for name in record["suites"] if (ratios := _ratios(record, name))}
    if not panels:
        return
    heights = [len(ratios) for ratios in panels.values()]
    height = INCHES_PER_BAR * (sum(heights) + HEADING_BARS * (len(panels) + 2))
    figure = Figure(figsize=(9, height), layout="constrained")
    figure.suptitle(f"pagedkv's speed over the best peer's, {record['card']}")
    grid = figure.subplots(len(panels), squeeze=False, sharex=True, height_ratios=heights)
    for axes, (name, ratios) in zip(grid[:, 0], panels.items(), strict=True):
        _draw(axes, name, ratios)
    figure.savefig(path, dpi=100)


def _ratios(record: Json, name: str) -> dict[str, float]:
    suite = record["suites"][name]
    ratios = {case["name"]: speedup(case, role="peer") for case in suite["cases"]}
    return {case: ratio for case, ratio in ratios.items() if ratio and suite["bound"] != "host"}


def _draw(axes: Axes, title: str, ratios: dict[str, float]) -> None:
    values = list(ratios.values())
    bars = axes.barh(list(ratios), values, color=[WIN if ratio >= 1 else LOSS for ratio in values])
    axes.bar_label(bars, fmt=f"%.2f{TIMES}", padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_title(title, loc="left", fontsize=10)
    axes.set_ylim(len(values) - 0.5, -0.5)
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
