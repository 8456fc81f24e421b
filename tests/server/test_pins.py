"""A request can have its prompt kept for a time, and the metrics say where hits came from."""

import asyncio
import json
import math

import pytest

from pagedkv.errors import InvalidArgumentError
from tests.server.live import serve, wait_until

from pagedkv.server import pins  # isort: skip
from pagedkv.server.app import check_settings  # isort: skip


def usage(live, prompt, **fields):
    status, text = live.fetch("/v1/completions", {"prompt": prompt, "max_tokens": 1} | fields)
    assert status == 200
    last = text.split("data: ")[-2] if fields.get("stream") else text
    return json.loads(last)["usage"]["prompt_tokens_details"]


def churn(live):
    for letter in "uvwxyz":
        usage(live, letter * 700)


def test_a_prompt_outlives_others_until_its_time_is_up(monkeypatch):
    with serve("toy", max_cache_ttl=600, engine_options={"kv_offloading_size": 0.01}) as live:
        streamed = {"stream": True, "stream_options": {"include_usage": True}}
        assert usage(live, "a" * 40, cache_ttl=600) == {"cached_tokens": 0, "pinned_tokens": 32}
        assert usage(live, "b" * 20, cache_ttl=9, cache_salt="s", **streamed)["pinned_tokens"] == 16
        body = {"input": "c" * 20, "max_output_tokens": 1, "cache_ttl": 600}
        response = json.loads(live.fetch("/v1/responses", body)[1])
        assert response["usage"]["input_tokens_details"]["pinned_tokens"] == 32
        usage(live, "d" * 20)
        churn(live)
        assert usage(live, "a" * 40) == {"cached_tokens": 32}
        assert live.metrics()["host_cache_hits_total", "toy"] == 0
        assert usage(live, "d" * 20) == {"cached_tokens": 16}
        metrics = live.metrics()
        names = ["host_cache_hits_total", "store_cache_hits_total", "store_errors_total"]
        assert [metrics[name, "toy"] for name in names] == [16, 0, 0]
        assert metrics["num_used_host_blocks", "toy"] > 0
        assert metrics["num_pinned_blocks", "toy"] >= 4

        # Past the pins' share, or their number, it is answered all the same.
        assert usage(live, "e" * 2040, cache_ttl=600)["pinned_tokens"] == 0
        monkeypatch.setattr(pins, "MAX_PINS", 2)
        assert usage(live, "f" * 40, cache_ttl=600)["pinned_tokens"] == 0

        live.engine._engine._keeper.pins.clock = lambda: 1e12
        usage(live, "g")
        wait_until(lambda: live.metrics()["num_pinned_blocks", "toy"] == 0)


@pytest.mark.parametrize(("limit", "words"), [(0, "--max-cache-ttl"), (60, "at most 60")])
def test_the_operators_limit_holds(limit, words):
    with serve("toy", max_cache_ttl=limit) as live:
        for seconds in (61, 0, -1):
            status, text = live.fetch("/v1/completions", {"prompt": "a", "cache_ttl": seconds})
            error = json.loads(text)["error"]
            assert (status, error["param"]) == (400, "cache_ttl")
            assert words in error["message"]


@pytest.mark.parametrize("limit", [-1, math.nan, math.inf, "60", True])
def test_a_bad_limit_is_refused(limit):
    with pytest.raises(InvalidArgumentError, match="max_cache_ttl"):
        check_settings("toy", max_cache_ttl=limit)


def test_an_engine_that_sleeps_costs_no_reply_and_refuses_new_work_by_name(monkeypatch):
    with serve("toy", max_cache_ttl=600) as live:
        pin = live.engine.pin

        async def sleep_and_pin(*arguments):
            await live.engine.sleep()
            return await pin(*arguments)

        monkeypatch.setattr(live.engine, "pin", sleep_and_pin)
        assert usage(live, "a" * 40, cache_ttl=600)["pinned_tokens"] == 0
        status, text = live.fetch("/v1/completions", {"prompt": "a"})
        assert (status, json.loads(text)["error"]["code"]) == (503, "engine_asleep")
        asyncio.run(live.engine.wake_up())
        assert usage(live, "a") == {"cached_tokens": 0}
