"""Serve a model over HTTP, with OpenAI's API."""

import argparse
import gc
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
# Requests leave no cycles, but by default a burst of them has the collector walk those in flight
# again and again, while the GPU waits. A stream has about a hundred objects.
GC_THRESHOLDS = (50_000, 10, 10)
_LIBRARIES = ("fastapi", "prometheus_client", "uvicorn")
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
    add_engine_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.shutdown_timeout < 0:
        raise InvalidArgumentError("--shutdown-timeout must not be negative")
    if arguments.model_name and arguments.model not in (DEFAULT_MODEL, arguments.model_name):
        raise InvalidArgumentError("give MODEL or --model, not both")
    if missing := [name for name in _LIBRARIES if importlib.util.find_spec(name) is None]:
        raise PagedKVError(f"serve needs {', '.join(missing)}: pip install 'pagedkv[server]'")

    from pagedkv.engine.async_engine import AsyncLLMEngine
    from pagedkv.engine.chat.reply import ReplyOptions
    from pagedkv.server.app import check_settings, create_app
    from pagedkv.server.serving import BACKLOG, Server, bind, make_room_for, url_of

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
    max_connections = make_room_for(arguments.max_connections)
    with bind(arguments.host, arguments.port) as listener:
        # With the default seed, replicas and restarts would all draw the same samples.
        engine = AsyncLLMEngine(model, seed=secrets.randbits(63), **options)
        try:
            server = Server(
                create_app(engine, name, **settings, **parsers),
                engine,
                drain_seconds=arguments.shutdown_timeout,
                access_log=arguments.access_log,
                max_connections=max_connections,
                **given_flags(arguments, ["upload_timeout"]),
            )
            server.stop_on_sigterm()
            # Or else each full collection walks all of torch and transformers, while streams wait.
            gc.collect()
            gc.freeze()
            gc.set_threshold(*GC_THRESHOLDS)
            listener.listen(BACKLOG)
            print(f"pagedkv: serving {name} on {url_of(listener)}", file=sys.stderr, flush=True)
            server.run([listener])
        finally:
            engine.shutdown()
    return 0
