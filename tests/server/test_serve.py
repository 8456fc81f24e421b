"""`pagedkv serve` as a process of its own, and the short form of the soak."""

import json
import signal
import socket
import sys
from pathlib import Path

import pytest

pytest.importorskip("fastapi")

from bench.soak import make_cases, running_server, soak
from pagedkv.cli import main


def test_a_short_soak_passes_and_then_sigterm_drains(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.delenv("PAGEDKV_API_KEY", raising=False)
    with running_server("cpu") as server:
        report = soak(server, make_cases(24, "cpu"), num_requests=120, concurrency=40)
        assert report.faults() == []
        assert report.outcomes == {"answered": 72, "abandoned": 40, "refused": 8}

        body = {"prompt": "a", "max_tokens": 300, "ignore_eos": True, "stream": True}
        with server.connect() as connection:
            headers = {"Content-Type": "application/json"}
            connection.request("POST", "/v1/completions", json.dumps(body), headers)
            response = connection.getresponse()
            server.process.send_signal(signal.SIGTERM)
            *_, last, done = response.read().strip().split(b"\n\n")
        assert b'"finish_reason":"length"' in last
        assert done == b"data: [DONE]"
        assert server.process.wait() == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--port", "70000"], "port must be"),
        (["--host", "", "--port", "0"], "host is empty"),
        (["--api-key", "", "--port", "0"], "api_key"),
        (["--max-queue-size", "0", "--port", "0"], "max_queue_size"),
        (["--max-connections", "0", "--port", "0"], "--max-connections"),
        (["--upload-timeout", "0", "--port", "0"], "upload_timeout"),
        (["--upload-timeout", "nan", "--port", "0"], "upload_timeout"),
        (["--tool-call-parser", "qwen", "--port", "0"], "tool_call_parser must be one of auto"),
        (["--reasoning-parser", "on", "--port", "0"], "reasoning_parser must be one of auto"),
        (["--model", "another", "--port", "0"], "not both"),
        (["--shutdown-timeout", "-1", "--port", "0"], "--shutdown-timeout"),
    ],
)
def test_a_bad_flag_gets_one_line(flags, message, capsys):
    assert main(["serve", "toy", *flags]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_port_in_use_is_found_before_the_model_is_loaded(tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["serve", str(tmp_path), "--port", str(port)]) == 1
    assert f"cannot listen on 127.0.0.1:{port}" in capsys.readouterr().err


def test_without_the_extra_it_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert main(["serve", "toy", "--port", "0"]) == 1
    assert "pip install 'pagedkv[server]'" in capsys.readouterr().err
