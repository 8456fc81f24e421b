"""`pagedkv serve`'s two processes: neither outlasts the other, and signals reach the server."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess

import pytest

pytest.importorskip("fastapi")

from pagedkv.engine.model import toy
from tests.engine.ranks import processes
from tests.engine.ranks.conftest import hears_ctrl_c  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name != "posix", reason="has one process")]

ENDLESS = {"prompt": "a", "n": 64, "max_tokens": 2000, "ignore_eos": True, "stream": True}


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("PAGEDKV_API_KEY", raising=False)


def started(*flags, model="toy", **options):
    """In a group of its own, as a shell starts it."""
    command = ["-m", "pagedkv", "serve", model, "--device", "cpu", "--port", "0", *flags]
    options |= {"stderr": subprocess.PIPE, "stdout": subprocess.DEVNULL}
    return processes.python(*command, start_new_session=True, **options)


@contextlib.contextmanager
def streaming(*flags, **options):
    with started(*flags, **options) as parent:
        port = int(processes.line_with("pagedkv: serving", parent.stderr).rpartition(":")[2])
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=processes.PATIENCE)
        with contextlib.closing(connection):
            headers = {"Content-Type": "application/json"}
            connection.request("POST", "/v1/completions", json.dumps(ENDLESS), headers)
            response = connection.getresponse()
            assert response.readline().startswith(b"data: ")
            yield parent, port, response


def error_in(response):
    *_, last, done = response.read().strip().split(b"\n\n")
    assert done == b"data: [DONE]"
    return json.loads(last.removeprefix(b"data: "))["error"]


def ending_of(process):
    log = process.communicate(timeout=processes.PATIENCE)[1]
    assert "Traceback" not in log
    return process.returncode, log.splitlines()[-1]


def is_closed(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def test_a_killed_engine_fails_the_streams_and_leaves_no_orphan():
    with streaming() as (parent, _, response):
        [child] = parent.children()
        parent.kill()
        error = error_in(response)
        assert error["code"] == "engine_stopped"
        assert error["message"] == "the engine's process has ended"
        processes.wait_until_gone([child])


def test_a_killed_http_process_ends_the_engine():
    """With no standard input, whose number then goes to one of the child's sockets."""
    with streaming(preexec_fn=lambda: os.close(0)) as (parent, _, _):
        [child] = parent.children()
        child.kill()
        assert ending_of(parent) == (1, "pagedkv: error: the HTTP process has ended by signal 9")


@pytest.mark.parametrize(("flags", "num_children"), [([], 1), (["--no-http-process"], 0)])
def test_one_ctrl_c_drains_and_a_second_ends_the_requests(flags, num_children):
    with streaming(*flags, "--shutdown-timeout", "3600") as (parent, port, response):
        children = parent.children()
        assert len(children) == num_children
        for each in [parent, *children]:  # as systemd does
            each.send_signal(signal.SIGINT)
        processes.wait_until(lambda: is_closed(port))
        assert not any(b'"error"' in response.readline() for _ in range(4000))
        os.killpg(parent.pid, signal.SIGINT)
        assert "shut down" in error_in(response)["message"]
        assert ending_of(parent) == (130, "pagedkv: interrupted")
        processes.wait_until_gone(children)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_before_it_serves_leaves_no_orphan(number):
    with started() as parent:
        children = processes.wait_until(parent.children)
        os.killpg(parent.pid, number)
        log = parent.communicate(timeout=processes.PATIENCE)[1]
        assert "serving" not in log
        assert "Traceback" not in log
        processes.wait_until_gone(children)


def test_a_tokenizer_that_cannot_be_copied_is_served_by_one_process(tmp_path):
    vocabulary = toy.make_tokenizer().get_vocab() | {"##": 255}
    (tmp_path / "vocab.json").write_text(json.dumps(vocabulary))
    (tmp_path / "merges.txt").write_text("# #\n")
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    (tmp_path / "config.json").write_text(json.dumps(toy.CONFIG.values | {"vocab_size": 300}))
    with started("--load-format", "dummy", model=tmp_path) as parent:
        assert "warning" in processes.line_with("--no-http-process", parent.stderr)
        processes.line_with("pagedkv: serving", parent.stderr)
        assert not parent.children()
