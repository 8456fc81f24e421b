"""A real server on loopback, in a thread of the tests' process."""

import asyncio
import contextlib
import http.client
import json
import pickle
import signal
import socket
import threading

import pytest

pytest.importorskip("fastapi")
pytest.importorskip("openai")

import openai
from prometheus_client.parser import text_string_to_metric_families

from pagedkv import AsyncLLMEngine
from pagedkv.server import create_app
from pagedkv.server.process.child import READY, ChildServer, Job
from pagedkv.server.process.host import host
from pagedkv.server.process.remote import Description
from pagedkv.server.serving import Server, bind, url_of
from tests.engine.gated import SMALL, GatedToy, until

IS_LINKED = False  # conftest.py runs each test both ways
JSON = {"Content-Type": "application/json"}
# What the client says of /v1/completions.
IGNORE_DEPRECATED = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


class Live:
    def __init__(self, engine, server, listener, api_key):
        self.engine, self.server = engine, server
        self.port = listener.getsockname()[1]
        self.client = openai.OpenAI(
            base_url=f"{url_of(listener)}/v1",
            api_key=api_key or "none",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),  # never through a proxy
        )

    def send(self, path, body=None, headers=JSON):
        """A connection on which a request has been sent, and nothing read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def fetch(self, *request, **options):
        with contextlib.closing(self.send(*request, **options)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def signal(self, number):
        is_passed_on = isinstance(self.server, ChildServer) and number == signal.SIGINT
        (self.server.interrupt if is_passed_on else self.server.handle_exit)(number, None)

    def metrics(self):
        return {
            (sample.name.removeprefix("pagedkv:"), *sample.labels.values()): sample.value
            for family in text_string_to_metric_families(self.fetch("/metrics")[1])
            for sample in family.samples
        }


def wait_until(condition):
    asyncio.run(until(condition))


@contextlib.contextmanager
def linked_server(engine, job):
    """The two sides of `pagedkv serve`, as threads, so that a test can reach into both."""
    near, far = socket.socketpair()

    def parent():
        if near.recv(len(READY)):
            asyncio.run(host(engine, near))

    thread = threading.Thread(target=parent, daemon=True)
    with near:
        thread.start()
        with far:
            yield ChildServer(pickle.loads(pickle.dumps(job)), far)
        thread.join()


@contextlib.contextmanager
def serve(
    model, *, engine_options=None, limits=None, drain_seconds=60, wrap=lambda app: app, **settings
):
    engine = AsyncLLMEngine(model, device="cpu", **SMALL, **engine_options or {})
    options = {"drain_seconds": drain_seconds, "access_log": False, **(limits or {})}
    with bind("127.0.0.1", 0) as listener, contextlib.ExitStack() as stack:
        if IS_LINKED:
            job = Job(Description.of(engine), {"model_name": "toy", **settings}, options)
            server = stack.enter_context(linked_server(engine, job))
        else:
            server = Server(create_app(engine, "toy", **settings), engine, **options)
        server.config.app = wrap(server.config.app)
        listener.listen()
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        live = Live(engine, server, listener, settings.get("api_key"))
        thread.start()
        try:
            with live.client:
                yield live
        finally:
            if isinstance(model, GatedToy):
                model.gate.set()  # a test that failed may have left it shut
            server.should_exit = True
            thread.join()
            engine.shutdown()
