"""The engine benchmark runs, and its page is made from what it records."""

import argparse
from pathlib import Path

import pytest

from bench.engine import models, report, runs, workloads

PAGE = Path(__file__).parents[2] / "docs" / "engine-benchmarks.md"


def test_the_batch_case_and_its_floor_are_the_published_ones():
    batch = workloads.batch()
    assert (sum(map(len, batch.prompts)), batch.num_output_tokens) == (142_827, 133_966)
    card = {"read_tb_per_s": 3.18, "matmul_tflop_per_s": 790}
    for name, rate in [("Qwen3-0.6B", 27_300), ("Qwen3-8B", 10_300)]:
        seconds = workloads.floor_seconds(batch, models.CONFIGS[name], card)
        assert batch.num_output_tokens / seconds == pytest.approx(rate, rel=0.01)


def test_every_case_runs_and_fills_the_page(tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "_describe_machine", lambda: None)
    models.write_folder("tiny", tmp_path)
    args = argparse.Namespace(cases=runs.CASES, scale=0.01, options={"device": "cpu"})
    ours = {"engine": "pagedkv", "model": "tiny", **runs.run_pagedkv("tiny", tmp_path, args, 0.0)}
    assert ours["batch"]["num_cached_tokens"] == 0
    stopped = {"tokens_per_s": 1234, "seconds": 10, "share_done": 0.09, "attention": "sdpa"}
    peer = {"engine": "transformers", "model": "tiny", "version": "5", "peak_gib": 1}
    record = {"options": args.options, "scale": 0.01, "runs": [ours, peer | {"batch": stopped}]}
    page = report.fill(PAGE.read_text(encoding="utf-8"), record)
    assert report.MISSING not in page
    for words in ("1,234 (stopped after 10 s, at 9.0%)", "not run", "Not the defaults"):
        assert words in page
    assert report.fill(page, record) == page
    assert report.fill(page, record | {"runs": []}).count(report.MISSING) == 4
