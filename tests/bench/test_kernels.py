import json
from dataclasses import replace

import pytest
import torch

from bench.kernels import peers, plot, report
from bench.kernels.contestant import Contestant, require
from bench.kernels.measure import measure
from bench.kernels.suites import SUITES, select
from pagedkv.tuning.cases import Case
from pagedkv.tuning.inputs import Inputs

X = report.TIMES


def test_names_tell_a_suites_cases_apart():
    for suite in SUITES.values():
        assert len({case.name for case in suite.cases}) == len(suite.cases)


def test_selection():
    assert list(select(["prefill"])) == ["prefill/128", "prefill/16", "prefill/dense"]
    suite = select(["decode"], cases=["64x4096"], contestants=["ours", "fa3"])["decode"]
    assert [case.name for case in suite.cases] == ["32/8/128, 64 x 4096"]
    assert {each.name for each in suite.contestants} == {"pagedkv", "no plan", "plan alone", "FA3"}
    with pytest.raises(ValueError, match="unknown suites"):
        select(["decod"])
    with pytest.raises(ValueError, match="no case"):
        select(cases=["nothing"])


def test_flashinfers_page_table_lists_the_same_blocks():
    inputs = Inputs(Case(2, 1, 8, (9, 8), block_size=4, num_shared=4), "cpu", num_copies=1)
    tables = inputs.block_tables.tolist()
    starts, blocks, in_last = (each.tolist() for each in peers._pages(inputs, first_key=4))
    assert (starts, blocks, in_last) == ([0, 2, 3], [*tables[0][1:], tables[1][1]], [1, 4])


def test_a_contestant_that_is_wrong_or_raises_is_reported_and_the_others_are_timed():
    def with_nan(inputs):
        return lambda k, v: inputs.expected.index_fill(0, torch.tensor([1]), torch.nan)

    contestants = [
        Contestant("wrong", "peer", lambda inputs: lambda k, v: inputs.expected * 1.1),
        Contestant("nan", "peer", with_nan),
        Contestant("raises", "peer", lambda inputs: lambda k, v: 1 / 0),
        Contestant("declines", "peer", lambda inputs: require(False, "too small")),
        Contestant("right", "peer", peers.sdpa, {"backend": "MATH"}),
    ]
    case = Case(4, 2, 8, (5, 5), query_lens=(5, 5), block_size=None)
    wrong, nan, raises, declines, right = measure(
        case, contestants, on_host=True, device="cpu", rounds=1
    )
    assert wrong["failed"] == "WrongResultError: relative error 0.1"
    assert nan["failed"] == "WrongResultError: relative error inf"
    assert raises["failed"].startswith("ZeroDivisionError")
    assert declines["skipped"] == "too small"
    assert ["us" in each for each in (wrong, nan, raises, declines, right)] == [False] * 4 + [True]


@pytest.mark.gpu
def test_graphs_are_timed_and_their_output_is_checked():
    suite = SUITES["decode"]
    ours = [each for each in suite.contestants if each.is_ours]
    planned, unplanned, plan = measure(replace(suite.cases[0], seq_lens=(4096,) * 8), ours)
    assert min(planned["us"], unplanned["us"], plan["us"]) > 0
    assert 0 < planned["error"] < 0.02
    assert plan["error"] is None


@pytest.fixture
def record():
    def timed(name, role, us):
        return {"name": name, "role": role, "us": us, "error": 0.003}

    first = [timed("pagedkv", "ours", 10), timed("A", "peer", 50), timed("A", "peer", 40)]
    first += [timed("dense", "aside", 5), {"name": "B", "role": "peer", "failed": "no luck"}]
    second = [timed("pagedkv", "ours", 20), timed("A", "peer", 30), timed("B", "peer", 5)]
    second += [{"name": "C", "role": "peer", "skipped": "does not import"}]
    cases = [
        {"name": "first", "bytes": 20_000_000, "flops": 1, "results": first},
        {"name": "second", "bytes": 50_000_000, "flops": 1, "results": second},
    ]
    machine = {"card": "H0", "versions": {}, "read_tb_per_s": 2.5, "matmul_tflop_per_s": 700}
    return {"format": 1, **machine, "suites": {"decode": {"bound": "memory", "cases": cases}}}


def test_table(record):
    lines = report.table(record, "decode").splitlines()
    head, _, first, second, mean, worst = (
        [cell.strip() for cell in line.split("|")[2:-1]] for line in lines
    )
    assert head == ["pagedkv", "A", "dense", "B", "TB/s", "of ceiling", "vs best peer"]
    assert first == ["10.0", "40.0", "5.0", "failed", "2.00", "80%", f"4.00{X}"]
    assert second == ["20.0", "30.0", "", "5.0", "2.50", "100%", f"0.25{X}"]
    assert mean == ["", f"2.45{X}", f"0.50{X}", f"0.25{X}", "", "", f"1.00{X}"]
    assert worst == ["", f"1.50{X}", f"0.50{X}", f"0.25{X}", "", "", f"0.25{X}"]
    assert report.failures(record) == ["B on decode, first: no luck"]


def test_filling_a_page_replaces_only_the_marked_blocks(record):
    blocks = [f"<!-- kernels: {name} -->\nstale\n<!-- end -->" for name in ("decode", "mla")]
    page = report.fill("\nprose\n".join(blocks), record)
    assert "stale" not in page
    assert report.table(record, "decode") + "\n<!-- end -->\nprose\n" in page
    assert page.endswith("Not measured in this run.\n<!-- end -->")
    assert report.fill(page, record) == page


def test_plot_and_format_version(record, tmp_path):
    plot.save(record, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    (tmp_path / "later.json").write_text(json.dumps(record | {"format": 2}))
    with pytest.raises(ValueError, match="format 2"):
        report.load(tmp_path / "later.json")
