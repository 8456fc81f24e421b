"""The benchmark of speculative decoding runs, on models that take no time."""

import json

import pytest

from bench import speculation

pytestmark = pytest.mark.slow


def figures(capsys, *arguments):
    speculation.main(list(arguments))
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_speed(capsys):
    sizes = "--scale", "0.01", "--max-tokens", "3"
    lines = figures(capsys, "speed", "--models", "tiny", "--checkpoint", "toy", *sizes)
    assert all(line["4_drafts"] > 0 for line in lines[:2])
    assert [line["case"] for line in lines[2:4]] == ["nothing accepted", "batch"]
    assert [line["task"] for line in lines[4:]] == list(speculation.TASKS)


def test_acceptance(capsys):
    lines = figures(capsys, "acceptance", "--checkpoint=toy", "--draft=toy", "--max-tokens=6")
    assert all(line["same_tokens"] for line in lines)
    assert [line["tokens_per_step"] for line in lines[4:]] == [3] * 4
