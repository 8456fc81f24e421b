"""The benchmark of speculative decoding runs, on models that take no time."""

import json

import pytest

from bench import speculation

pytestmark = pytest.mark.slow


def figures(capsys, *arguments):
    speculation.main(list(arguments))
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize("method", speculation.METHODS)
def test_speed(capsys, method):
    sizes = "--scale", "0.01", "--max-tokens", "3"
    names = "--models=tiny", "--checkpoint=toy", "--draft=toy"
    lines = figures(capsys, "speed", *names, f"--methods={method}", *sizes)
    assert {line["method"] for line in lines} == {method}
    assert [line["case"] for line in lines[:2]] == ["nothing accepted", "batch"]
    assert lines[0]["accepted"] == 0
    assert all(line["4_drafts"] > 0 for line in lines[2:4])
    assert [line["task"] for line in lines[4:]] == list(speculation.TASKS)


def test_acceptance(capsys):
    lines = figures(capsys, "acceptance", "--checkpoint=toy", "--draft=toy", "--max-tokens=6")
    assert all(line["same_tokens"] for line in lines)
    assert [line["tokens_per_step"] for line in lines[4:]] == [3] * 4
