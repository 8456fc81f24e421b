"""Clients that leave, a full queue, a failed engine, the guards, and draining."""

import json
import signal

import pytest

from pagedkv.errors import InvalidArgumentError
from tests.engine.gated import GatedToy
from tests.server.live import IGNORE_DEPRECATED, JSON, create_app, openai, serve, wait_until

pytestmark = IGNORE_DEPRECATED

PATH = "/v1/completions"
ENDLESS = {"prompt": "Hello", "max_tokens": 2000, "ignore_eos": True}
SHORT = {"prompt": "Hello", "max_tokens": 4, "ignore_eos": True}


@pytest.fixture
def model():
    return GatedToy()


def hold(model, live, body):
    """Send a request, and keep the engine in its first step."""
    model.gate.clear()
    connection = live.send(PATH, body)
    wait_until(model.is_waiting.is_set)
    return connection


def open_stream(live, **fields):
    return live.client.completions.create(model="toy", prompt="a", stream=True, **fields)


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_aborts_even_while_nothing_is_being_sent(model, stream):
    with serve(model, engine_options={"max_queue_size": 1}) as live:
        connection = hold(model, live, ENDLESS | {"stream": stream})
        with pytest.raises(openai.RateLimitError) as refusal:
            open_stream(live)
        assert refusal.value.code == "queue_full"
        assert refusal.value.response.headers["retry-after"] == "1"
        connection.close()
        # A bad request is told so only once the queue has room.
        wait_until(lambda: live.fetch(PATH, {"prompt": ""})[0] == 400)
        model.gate.set()
        assert live.fetch(PATH, SHORT)[0] == 200
        stats = live.engine.stats()
    assert (stats.num_generated_tokens, stats.num_free_blocks) == (1 + 4, stats.num_blocks)


def test_a_host_apps_middleware_sees_a_response_even_if_the_client_has_left(model):
    statuses = []

    def mounted(app):
        host = type(app)()
        host.mount("/", app)

        @host.middleware("http")
        async def watch(request, call_next):
            response = await call_next(request)
            statuses.append(response.status_code)
            return response

        return host

    with serve(model, wrap=mounted) as live:
        hold(model, live, ENDLESS).close()
        wait_until(lambda: statuses)
        model.gate.set()
        assert live.fetch(PATH, SHORT)[0] == 200
    assert statuses == [499, 200]


def test_a_failed_step_reaches_every_client_and_health(model):
    with serve(model) as live:
        unstreamed = hold(model, live, ENDLESS)
        streamed = open_stream(live)
        assert live.fetch("/health")[0] == 200
        model.error = RuntimeError("the card fell out")
        model.gate.set()
        with pytest.raises(openai.APIError, match="the card fell out"):
            list(streamed)
        assert unstreamed.getresponse().status == 503
        unstreamed.close()
        for status, text in [live.fetch(PATH, SHORT), live.fetch("/health")]:
            assert (status, json.loads(text)["error"]["code"]) == (503, "engine_stopped")
        assert live.fetch("/metrics")[0] == 200


@pytest.mark.parametrize(
    ("drain_seconds", "signals"), [(0, [signal.SIGTERM]), (3600, [signal.SIGINT] * 2)]
)
def test_requests_that_outlast_the_drain_are_told_so(model, drain_seconds, signals):
    with serve(model, drain_seconds=drain_seconds) as live:
        streamed = open_stream(live, n=64, max_tokens=2000, extra_body={"ignore_eos": True})
        for number in signals:
            live.signal(number)
        with pytest.raises(openai.APIError, match="shut down"):
            list(streamed)


def test_the_key_guards_all_of_v1_and_the_body_has_a_limit(model):
    with serve(model, api_key="right", max_body_bytes=100) as live:
        for given in [None, "Bearer wrong", "Bearer ", "Basic right", "Bearer rïght"]:
            headers = JSON | ({"Authorization": given} if given else {})
            for call in [(PATH, SHORT), ("/v1/chat/completions", {}), ("/v1/models/toy", None)]:
                assert live.fetch(*call, headers)[0] == 401
        with pytest.raises(openai.AuthenticationError, match="API key"):
            live.client.with_options(api_key="wrong").models.list()
        assert live.client.models.list().data[0].id == "toy"
        assert live.fetch("/health")[0] == live.fetch("/metrics")[0] == 200

        headers = JSON | {"Authorization": "Bearer right"}
        body = json.dumps(SHORT).encode().ljust(100)
        assert live.fetch(PATH, body, headers)[0] == 200
        assert live.fetch(PATH, body + b" ", headers)[0] == 413
        assert live.fetch(PATH, iter([body, b" "]), headers)[0] == 413  # chunked
        with pytest.raises(openai.APIStatusError, match="larger than 100 bytes"):
            live.client.completions.create(model="toy", prompt="a" * 2**22)

        for settings in [{"api_key": ""}, {"api_key": "a b"}, {"max_body_bytes": 0}]:
            with pytest.raises(InvalidArgumentError, match=next(iter(settings))):
                create_app(live.engine, "toy", **settings)


def test_a_bug_in_the_intake_fails_only_its_request(model, monkeypatch):
    class UnpicklableError(Exception): ...

    def fail(*_, **__):
        raise UnpicklableError("a secret")

    with serve(model) as live:
        with monkeypatch.context() as patch:
            patch.setattr(live.engine._engine, "make_request", fail)
            status, text = live.fetch(PATH, SHORT)
        assert (status, "secret" in text) == (500, False)
        assert live.fetch(PATH, SHORT)[0] == 200
