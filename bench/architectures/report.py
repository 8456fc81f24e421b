"""The sweep's page of the manual."""

import collections
import re

import transformers

from bench.architectures.compare import TOLERANCE
from bench.architectures.sweep import NOT_BUILT, REFUSED, RUNS, WRONG, Result

INTRODUCTION = """\
# Architectures from transformers

Every causal architecture in transformers {version}, through
[its own code](models.md#transformers-code): {summary}.
`python -m bench.architectures` writes this page.

Each is built at a tiny size with random weights, and run on a CPU as an object and as a checkpoint:
in chunks, preempted, and on cache hits. It counts as running if its float32 logprobs are within
{tolerance:g} of its own forward pass. The largest difference is {error:.0e}.

A real checkpoint may switch on a feature that its tiny model lacks, and be refused for that.
"""
SECTIONS = {
    WRONG: ("Wrong", "What happened"),
    RUNS: ("Those that run", "Beyond full attention"),
    REFUSED: ("Those that are refused", "Why"),
    NOT_BUILT: ("Those that the sweep cannot build", "What transformers raises at a tiny size"),
}


def summary(results: list[Result]) -> str:
    counts = collections.Counter(result.outcome for result in results)
    return ", ".join(f"{counts[each]} {each}" for each in (RUNS, REFUSED, NOT_BUILT, WRONG))


def page(results: list[Result]) -> str:
    error = max(result.error or 0 for result in results)
    facts = {"version": transformers.__version__, "tolerance": TOLERANCE, "error": error}
    lines = [INTRODUCTION.format(summary=summary(results), **facts)]
    for outcome, (title, column) in SECTIONS.items():
        names = collections.defaultdict(list)
        for result in results:
            if result.outcome == outcome:
                names[_first_clause(result.note)].append(f"`{result.model_type}`")
        if names:
            lines += [f"## {title}\n", f"| `model_type` | {column} |", "| --- | --- |"]
            lines += [f"| {', '.join(names[note])} | {note} |" for note in sorted(names)]
            lines.append("")
    return "\n".join(lines)


def _first_clause(note: str) -> str:
    return re.split(r", so |, which |\. ", note)[0].rstrip(":.")
