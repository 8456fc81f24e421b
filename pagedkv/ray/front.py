"""The deployment that clients reach. It answers for all replicas, or passes a request to one."""

import asyncio
import logging
from typing import Any

import prometheus_client
from fastapi import Request, Response
from fastapi.responses import JSONResponse
from prometheus_client.parser import text_string_to_metric_families
from ray.exceptions import RayActorError, RayTaskError
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle
from starlette.types import Receive, Scope, Send

from pagedkv.ray.prefixes import marks_of
from pagedkv.ray.relay import portable
from pagedkv.server import app
from pagedkv.server.encoding import to_event
from pagedkv.server.errors import Refusal, error_body, error_response
from pagedkv.server.replies import DONE

POLL_SECONDS = 10  # for the replicas to give their metrics or their health

logger = logging.getLogger(__name__)


class Front:
    """Reads each request, within the server's limits, and passes it on."""

    def __init__(
        self,
        replicas: DeploymentHandle,
        *,
        api_key: str | None,
        max_body_bytes: int,
        upload_timeout: float,
    ) -> None:
        self._replicas = replicas
        self._streams = replicas.options(stream=True)
        self._api_key = api_key
        self._limits = max_body_bytes, upload_timeout

    async def __call__(self, request: Request) -> Response:
        path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
        try:
            if (request.method, path) == ("GET", "/health"):
                await self._ask_all("check_health")
                return JSONResponse({"status": "ok"})
            if (request.method, path) == ("GET", "/metrics"):
                text = prometheus_client.generate_latest(_Merged(await self._ask_all("metrics")))
                return Response(text, media_type="text/plain; version=0.0.4")
            app.check_key(request, self._api_key)
            body = await app.read_bytes(request, *self._limits)
        except Refusal as refusal:
            return await error_response(request, refusal)
        marks = marks_of(body) if path.startswith("/v1/") else []  # /tokenize caches nothing
        return _Passed(self._streams.answer.remote(portable(request.scope), body, marks=marks))

    async def _ask_all(self, method: str) -> list[Any]:
        """The answers of the replicas that give one."""
        try:
            asked = self._replicas.broadcast(method)
            answers = await asked.results_async(timeout_s=POLL_SECONDS, return_exceptions=True)
        except (TimeoutError, DeploymentUnavailableError):
            answers = []
        if answers := [each for each in answers if not isinstance(each, BaseException)]:
            return answers
        raise Refusal(503, "the replicas have failed, or do not answer", code="engine_stopped")


class _Passed(Response):
    """A replica's reply. Ray cancels it when the client disconnects."""

    def __init__(self, pieces: Any) -> None:
        super().__init__()
        self._pieces = pieces

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_begun = False
        try:
            async for status, headers, data, is_last in self._pieces:
                if not has_begun:
                    has_begun = True
                    await send(
                        {"type": "http.response.start", "status": status, "headers": headers}
                    )
                await send({"type": "http.response.body", "body": data, "more_body": not is_last})
                if is_last:
                    return
        except asyncio.CancelledError:
            self._pieces.cancel()
            raise
        except (RayActorError, RayTaskError, DeploymentUnavailableError) as error:
            logger.exception("a replica did not finish a request")
            # It is not sent to another, in case it is the request that kills them.
            failure = error if isinstance(error, RayTaskError) else _replica_lost()
            if has_begun:
                events = b"".join([*to_event(error_body(failure)), DONE])
                await send({"type": "http.response.body", "body": events})
            else:
                response = await error_response(Request(scope), failure)
                await response(scope, receive, send)


def _replica_lost() -> Refusal:
    message = "the replica that had this request has died; try again"
    return Refusal(503, message, code="replica_lost", headers={"Retry-After": "1"})


class _Merged(prometheus_client.registry.Collector):
    """The replicas' metrics as one page, each with the label `replica`."""

    def __init__(self, pages: list[tuple[str, str]]) -> None:
        self._families: dict[str, prometheus_client.Metric] = {}
        for replica, page in pages:
            for family in text_string_to_metric_families(page):
                samples, family.samples = family.samples, []
                self._families.setdefault(family.name, family).samples += [
                    each._replace(labels=each.labels | {"replica": replica}) for each in samples
                ]

    def collect(self) -> list[prometheus_client.Metric]:
        return list(self._families.values())
