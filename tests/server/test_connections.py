"""Slow uploads, too many connections, and a server that stops during an upload."""

import contextlib
import http.client
import json
import logging
import signal
import socket

import pytest

from pagedkv.errors import InvalidArgumentError
from tests.engine.gated import GatedToy
from tests.server.live import JSON, serve, wait_until

# isort: split
from pagedkv.server import serving

PATH = "/v1/completions"
SHORT = {"prompt": "Hello", "max_tokens": 4}
HALF_AN_UPLOAD = (
    b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
    b'Content-Length: 100\r\n\r\n{"pro'
)


def connect(live, data=b""):
    client = socket.create_connection(("127.0.0.1", live.port), timeout=120)
    client.sendall(data)
    return client


def last_error(client):
    """The status and code of an error, after which the server must close the connection."""
    with http.client.HTTPResponse(client) as response:
        response.begin()
        code = json.load(response)["error"]["code"]
    assert client.recv(1) == b""
    return response.status, code


def test_a_slow_body_gets_408():
    with serve("toy", upload_timeout=0.1) as live, connect(live) as client:
        client.sendall(HALF_AN_UPLOAD)
        assert last_error(client) == (408, "upload_timeout")


@pytest.mark.parametrize("data", [b"", b"POST /v1/comp"])
def test_a_slow_head_loses_its_connection(data):
    with serve("toy", limits={"upload_timeout": 0.1}) as live, connect(live, data) as client:
        assert client.recv(1) == b""


def test_the_time_limit_is_for_each_head_and_not_for_answers():
    model = GatedToy()
    with serve(model, limits={"upload_timeout": 1}) as live:
        model.gate.clear()
        with contextlib.closing(live.send(PATH, SHORT)) as patient:
            wait_until(model.is_waiting.is_set)
            with connect(live) as later:
                assert later.recv(1) == b""
            model.gate.set()
            assert json.load(patient.getresponse())["choices"]
            patient.sock.sendall(b"POST /v1/comp")
            assert patient.sock.recv(1) == b""


def test_a_connection_over_the_limit_gets_503_and_harms_no_other():
    with serve("toy", limits={"max_connections": 1}) as live:
        with contextlib.closing(live.send("/health")) as first:
            first.getresponse().read()
            with connect(live, HALF_AN_UPLOAD + b" " * 95) as second:
                assert last_error(second) == (503, "too_many_connections")
            assert live.fetch("/health")[0] == live.fetch("/metrics")[0] == 200
            first.request("POST", PATH, json.dumps(SHORT), JSON)
            assert first.getresponse().status == 200
        wait_until(lambda: live.fetch(PATH, SHORT)[0] == 200)


@pytest.mark.parametrize(
    ("drain_seconds", "signals"), [(0, [signal.SIGTERM]), (3600, [signal.SIGINT] * 2)]
)
def test_an_upload_that_outlasts_the_drain_gets_503(caplog, drain_seconds, signals):
    with serve("toy", drain_seconds=drain_seconds) as live, connect(live, HALF_AN_UPLOAD) as client:
        wait_until(lambda: live.server.server_state.tasks)
        for number in signals:
            live.signal(number)
        assert last_error(client) == (503, "engine_stopped")
    assert [record for record in caplog.records if record.levelno >= logging.ERROR] == []


def test_the_limit_on_open_files_is_raised_or_sets_the_default(monkeypatch):
    resource = pytest.importorskip("resource")
    limits = [(1024, 4096)]
    monkeypatch.setattr(resource, "getrlimit", lambda _: limits[0])
    monkeypatch.setattr(resource, "setrlimit", lambda _, pair: limits.append(pair))
    assert (serving.make_room_for(1000), limits[-1]) == (1000, (3048, 4096))
    assert (serving.make_room_for(None), limits[-1]) == (3840, (4096, 4096))
    with pytest.raises(InvalidArgumentError, match="at most 3,840"):
        serving.make_room_for(4000)
