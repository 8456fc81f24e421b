"""A large reply is built and written a slice at a time."""

import asyncio
import json

import pytest

pytest.importorskip("fastapi")

from pagedkv.server import logprobs
from pagedkv.server.encoding import LazyList, to_json
from tests.server.live import serve


def test_lazy_lists_are_written_as_lists():
    inner = ({"b": LazyList(range(count)), "c": 'é"'} for count in range(3))
    written = b"".join(to_json({"a": LazyList(inner), "d": LazyList([]), "e": None}))
    expected = [{"b": list(range(count)), "c": 'é"'} for count in range(3)]
    assert json.loads(written) == {"a": expected, "d": [], "e": None}


@pytest.mark.parametrize("stream", [False, True])
def test_other_tasks_run_while_a_large_reply_is_built(monkeypatch, stream):
    finite, turns = logprobs._finite, [0]  # the logprobs written in each turn of the event loop

    def counted(score):
        if not turns[-1]:
            asyncio.get_running_loop().call_soon(turns.append, 0)
        turns[-1] += 1
        return finite(score)

    monkeypatch.setattr(logprobs, "_finite", counted)
    body = {"prompt": "a" * 500, "echo": True, "logprobs": 20, "max_tokens": 1, "n": 4}
    with serve("toy") as live:
        status, text = live.fetch("/v1/completions", body | {"stream": stream})
    parts = text.replace("data: ", "").split("\n\n")[:-2] if stream else [text]
    choices = [choice for part in parts for choice in json.loads(part)["choices"]]
    assert status == 200
    assert [len(choice["logprobs"]["top_logprobs"]) for choice in choices] == [501] * 4
    assert sum(turns) > 40_000
    assert max(turns) < 2_000
