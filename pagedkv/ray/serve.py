"""The server as an application of Ray Serve.

Ray's proxy --> Front --> PrefixRouter --> Replica, Replica, ...

The proxy chooses a replica before it has a request's body. So one `Front` reads that first.
"""

import contextlib
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

from ray import serve
from ray.serve.config import RequestRouterConfig
from starlette.types import Scope

from pagedkv.engine.chat.reply import ReplyOptions
from pagedkv.errors import InvalidArgumentError
from pagedkv.ray import engines
from pagedkv.ray.front import Front
from pagedkv.ray.prefixes import Mark
from pagedkv.ray.relay import Piece, Relay
from pagedkv.ray.router import PrefixRouter
from pagedkv.server import app

__all__ = ["build_app"]

MAX_ONGOING_REQUESTS = 2**16  # Ray's is 5. The limit that counts is each engine's, with its 429
HEALTH_CHECK_SECONDS = 1  # Ray's is 10. A failed engine looks idle, and so draws requests


def build_app(
    model: Any,
    *,
    num_replicas: int = 1,
    max_imbalance: int = 32,
    ray_actor_options: Mapping[str, Any] | None = None,
    served_model_name: str | None = None,
    api_key: str | None = None,
    max_body_bytes: int = app.DEFAULT_MAX_BODY_BYTES,
    upload_timeout: float = app.DEFAULT_UPLOAD_TIMEOUT,
    max_cache_ttl: float = 0,
    tool_call_parser: str = "auto",
    reasoning_parser: str | None = None,
    max_queue_size: int | None = None,
    **engine_options: Any,
) -> serve.Application:
    """Replicas of our server behind one address, for `ray.serve.run`. See docs/ray.md.

    A request goes to the replica that holds its prefix, unless that one has over `max_imbalance`
    unfinished requests more than another.
    """
    if served_model_name is None:
        if not isinstance(model, str | os.PathLike):
            raise InvalidArgumentError("a model object needs a served_model_name")
        served_model_name = os.fspath(model)
    limits: dict[str, Any] = {
        "api_key": api_key,
        "max_body_bytes": max_body_bytes,
        "upload_timeout": upload_timeout,
    }
    parsers: dict[str, Any] = {
        "tool_call_parser": tool_call_parser,
        "reasoning_parser": reasoning_parser,
    }
    app.check_settings(served_model_name, max_cache_ttl=max_cache_ttl, **limits)
    ReplyOptions(**parsers)
    engines.check_count("num_replicas", num_replicas)
    engines.check_count("max_imbalance", max_imbalance, least=0)
    engines.check_options(model, engine_options)
    if max_queue_size is not None:
        engines.check_count("max_queue_size", max_queue_size)
    if max_cache_ttl and engine_options.get("enable_prefix_caching") is False:
        raise InvalidArgumentError("max_cache_ttl needs enable_prefix_caching=True")

    engine_options, actor_options = engines.place(engine_options, ray_actor_options)
    replicas = serve.deployment(
        Replica,
        num_replicas=num_replicas,
        health_check_period_s=HEALTH_CHECK_SECONDS,
        max_ongoing_requests=MAX_ONGOING_REQUESTS,
        ray_actor_options=actor_options,
        request_router_config=RequestRouterConfig(
            request_router_class=PrefixRouter,
            request_router_kwargs={"max_imbalance": int(max_imbalance)},
        ),
    ).bind(
        model,
        engine_options | {"max_queue_size": max_queue_size},
        limits | parsers | {"model_name": served_model_name, "max_cache_ttl": max_cache_ttl},
    )
    front_options = {"num_cpus": 0}
    if ray_actor_options and "runtime_env" in ray_actor_options:  # it may be what brings pagedkv
        front_options["runtime_env"] = ray_actor_options["runtime_env"]
    return serve.deployment(
        Front, max_ongoing_requests=MAX_ONGOING_REQUESTS, ray_actor_options=front_options
    ).bind(replicas, **limits)


class Replica:
    """One engine and its server."""

    def __init__(self, model: Any, options: dict[str, Any], settings: dict[str, Any]) -> None:
        self._engine = engines.start_engine(model, options)
        self._relay = Relay(app.create_app(self._engine, **settings))

    async def answer(
        self, scope: Scope, body: bytes, *, marks: Sequence[Mark]
    ) -> AsyncIterator[Piece]:
        """`marks` are for the router."""
        async with contextlib.aclosing(self._relay.call(scope, body)) as pieces:
            async for piece in pieces:
                yield piece

    async def metrics(self) -> tuple[str, str]:
        scope = {"type": "http", "method": "GET", "path": "/metrics", "query_string": b""}
        [piece] = [each async for each in self._relay.call(scope | {"headers": []}, b"")]
        return serve.get_replica_context().replica_id.unique_id, piece.data.decode()

    async def check_health(self) -> None:
        """Ray calls it, and replaces a replica whose engine has failed."""
        await self._engine.check_health()

    def __del__(self) -> None:
        """Ray calls it after the last request. It waits for the store's writes."""
        if hasattr(self, "_engine"):
            self._engine.shutdown()
