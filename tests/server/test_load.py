"""Many streams get fewer events with the same text, and the load generator counts them."""

import asyncio
import contextlib
import json
import sys

import pytest

pytest.importorskip("fastapi")

from bench import http_cost, http_load
from pagedkv.server import pacing, replies
from tests.server.live import serve, wait_until


@pytest.fixture(scope="module")
def live(way):
    with serve("toy") as live:
        yield live


def chunks(live, path, body):
    *events, done, _ = live.fetch(path, body | {"stream": True})[1].split("\n\n")
    assert done == "data: [DONE]"
    return [json.loads(event.removeprefix("data: ")) for event in events]


def test_the_pause_grows_with_the_streams_up_to_a_limit():
    pace, pauses = pacing.Pace(), {}
    with contextlib.ExitStack() as stack:
        for count in range(1, 1001):
            stack.enter_context(pace.counting(count))
            pauses[count] = pace.pause
    assert [pauses[count] for count in (1, 4, 100, 1000)] == [0, 0, 0.04, 0.05]
    assert pace.pause == 0


def test_the_tokens_of_a_pause_come_in_one_event(live, monkeypatch):
    sleep, pauses = asyncio.sleep, []

    async def until_the_end(seconds):
        if seconds != 7:
            return await sleep(seconds)
        pauses.append(seconds)
        return await asyncio.to_thread(wait_until, lambda: not live.engine.stats().num_running)

    monkeypatch.setattr(pacing.Pace, "pause", 7)
    monkeypatch.setattr(asyncio, "sleep", until_the_end)
    body = {"prompt": "a", "max_tokens": 200, "logit_bias": {65: 100}}
    texts = [chunk["choices"][0]["text"] for chunk in chunks(live, "/v1/completions", body)]
    assert "".join(texts) == "A" * 200
    assert len(texts) == len(pauses) + 1 <= 3  # the books are settled just before the last output


@pytest.mark.parametrize("usage", [False, True])
@pytest.mark.parametrize("is_chat", [False, True])
def test_a_plain_event_is_what_the_general_way_gives(live, monkeypatch, is_chat, usage):
    plain_event, pairs = replies.ChoicesReply.plain_event, []

    def both(reply, delta):
        if event := plain_event(reply, delta):
            chunk = reply._chunk_of(delta.request_id, *delta.outputs)
            pairs.append((event, b"".join(replies.to_event(chunk))))
        return event

    monkeypatch.setattr(replies.ChoicesReply, "plain_event", both)
    body = {"messages": [{"role": "user", "content": "a"}]} if is_chat else {"prompt": ["a", "b"]}
    body |= {"max_tokens": 100, "ignore_eos": True, "stream_options": {"include_usage": usage}}
    last = chunks(live, f"/v1/{'chat/' * is_chat}completions", body)[-1]
    assert pairs
    assert [ours for ours, _ in pairs] == [general for _, general in pairs]
    assert not usage or last["usage"]["completion_tokens"] == (100 if is_chat else 200)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs a CPU clock for each thread")
@pytest.mark.parametrize("is_chat", [False, True])
def test_the_load_generator_gets_every_token_from_the_stand_in(is_chat):
    with http_cost.serving(0.001) as (port, _):
        load = http_load.Load(port, 12, rounds=2, tokens_out=20, chat=is_chat, processes=1)
        assert http_load.measure(load).num_tokens == 12 * 2 * 20


def test_it_fails_on_a_refusal_and_refuses_a_load_past_its_limits(live, monkeypatch, capsys):
    with pytest.raises(RuntimeError, match="400"):
        http_load._run(http_load.Load(live.port, 1, tokens_in=3000), start=0)
    monkeypatch.setattr(sys, "argv", ["http_load", "--port", str(live.port), "--streams", "5000"])
    with pytest.raises(SystemExit):
        http_load.main()
    assert "--streams must be from 1 to 4,096" in capsys.readouterr().err
