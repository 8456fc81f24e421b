"""Serve a model over HTTP, with OpenAI's API."""

import argparse
import contextlib
import functools
import importlib.util
import os
import secrets
import sys

from pagedkv.commands.engine_options import (
    DEFAULT_MODEL,
    add_engine_arguments,
    add_flags,
    engine_options,
    given_flags,
)
from pagedkv.errors import InvalidArgumentError, PagedKVError

API_KEY_VARIABLE = "PAGEDKV_API_KEY"
_LIBRARIES = ("fastapi", "prometheus_client", "uvicorn")
_ONE_PROCESS = "the tokenizer gives two tokens one id, so the server runs as with --no-http-process"
_FLAGS: dict[str, tuple[type, str]] = {
    "host": (str, "address to listen on (default: %(default)s)"),
    "port": (int, "0 takes a free one (default: %(default)s)"),
    "served_model_name": (str, "the model's name in the API (default: as loaded)"),
    "max_queue_size": (int, "most unfinished completions before 429"),
    "max_body_bytes": (int, "largest request before 413"),
    "max_connections": (int, "most open connections before 503 (default: 8192)"),
    "upload_timeout": (float, "seconds for a request's head, and for its body (default: 60)"),
    "max_logprobs": (int, "most logprobs that a request may ask for"),
    "max_cache_ttl": (float, "most seconds for which a request may pin its prompt (default: 0)"),
    "tool_call_parser": (str, "the format of tool calls (default: auto, from the checkpoint)"),
    "reasoning_parser": (str, "auto, or a format: always give thinking apart from the content"),
    "shutdown_timeout": (int, "seconds that requests get after SIGTERM (default: %(default)s)"),
    "access_log": (bool, "print a line for each request (default: on)"),
    "http_process": (bool, "handle HTTP in a second process (default: on, except on Windows)"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model_name", nargs="?", metavar="MODEL", help="the same as --model")
    add_flags(parser, _FLAGS)
    parser.add_argument(
        "--api-key",
        metavar="KEY",
        default=os.environ.get(API_KEY_VARIABLE),
        help=f"require this bearer token for all work (default: ${API_KEY_VARIABLE})",
    )
    parser.set_defaults(host="127.0.0.1", port=8000, shutdown_timeout=30, access_log=True)
    parser.set_defaults(http_process=os.name == "posix")
    add_engine_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.shutdown_timeout < 0:
        raise InvalidArgumentError("--shutdown-timeout must not be negative")
    if arguments.http_process and os.name != "posix":
        raise InvalidArgumentError("--http-process is not supported on Windows")
    if arguments.model_name and arguments.model not in (DEFAULT_MODEL, arguments.model_name):
        raise InvalidArgumentError("give MODEL or --model, not both")
    if missing := [name for name in _LIBRARIES if importlib.util.find_spec(name) is None]:
        raise PagedKVError(f"serve needs {', '.join(missing)}: pip install 'pagedkv[server]'")

    from pagedkv.engine.async_engine import AsyncLLMEngine
    from pagedkv.engine.chat.reply import ReplyOptions
    from pagedkv.server.app import check_settings, create_app
    from pagedkv.server.process.parent import HTTPProcess, can_be_copied
    from pagedkv.server.serving import BACKLOG, Server, bind, collect_seldom, make_room_for, url_of

    model = arguments.model if arguments.model_name is None else arguments.model_name
    name = arguments.served_model_name or model
    settings = given_flags(
        arguments, ["api_key", "max_body_bytes", "upload_timeout", "max_cache_ttl"]
    )
    parsers = given_flags(arguments, ["tool_call_parser", "reasoning_parser"])
    options = engine_options(arguments) | given_flags(arguments, ["max_queue_size", "max_logprobs"])
    # Whatever can be checked without the model is checked before the wait for it.
    check_settings(name, **settings)
    ReplyOptions(**parsers)
    if arguments.max_cache_ttl and options.get("enable_prefix_caching") is False:
        raise InvalidArgumentError("--max-cache-ttl needs prefix caching")
    app_options = {"model_name": name, **settings, **parsers}
    server_options = given_flags(arguments, ["upload_timeout", "access_log"])
    server_options["drain_seconds"] = arguments.shutdown_timeout
    server_options["max_connections"] = make_room_for(arguments.max_connections)
    with bind(arguments.host, arguments.port) as listener, contextlib.ExitStack() as cleanup:
        line = f"pagedkv: serving {name} on {url_of(listener)}"
        announce = functools.partial(print, line, file=sys.stderr, flush=True)
        child = None
        if arguments.http_process:
            child = cleanup.enter_context(contextlib.closing(HTTPProcess(listener)))
        # With the default seed, replicas and restarts would all draw the same samples.
        engine = AsyncLLMEngine(model, seed=secrets.randbits(63), **options)
        cleanup.callback(engine.shutdown)
        if child is not None and not can_be_copied(engine.get_tokenizer()):
            print(f"pagedkv: warning: {_ONE_PROCESS}", file=sys.stderr)
            child.close()
            child = None
        collect_seldom()
        listener.listen(BACKLOG)
        if child is not None:
            child.serve(engine, app_options, server_options, announce)
        else:
            server = Server(create_app(engine, **app_options), engine, **server_options)
            server.stop_on_sigterm()
            announce()
            server.run([listener])
    return 0
