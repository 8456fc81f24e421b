"""Limits on connections. An app cannot keep them, since it hears only of whole request heads."""

import asyncio
from typing import Any

import anyio
from fastapi import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from pagedkv.server.errors import Refusal, error_response

REFUSAL_SECONDS = 2  # for a connection over the limit to send its request, and hear why not
ALWAYS_ANSWERED = ("/health", "/metrics")  # or a supervisor would take a busy server for dead


def limited_protocol(max_connections: int, head_seconds: float) -> type[asyncio.Protocol]:
    """uvicorn's protocol, with a limit on connections and on the wait for a request's head.

    uvicorn has no such timeout. Its own limit answers in plain text, and also refuses the
    connections that were there first.
    """
    admitted: set[asyncio.Protocol] = set()

    class Protocol(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
        app: Any
        _timer: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.BaseTransport) -> None:
            super().connection_made(transport)
            if len(admitted) < max_connections:
                admitted.add(self)
            else:
                self.app = _refusing(self.app, max_connections)
            self._start_timer()

        def data_received(self, data: bytes) -> None:
            earlier = self.cycle
            super().data_received(data)
            if self.cycle is not earlier:  # a head is whole, and the app times the body
                self._stop_timer()
            elif self._timer is None and self._is_between_requests():
                self._start_timer()  # a part of a head, or the rest of a body that was refused

        def connection_lost(self, error: Exception | None) -> None:
            admitted.discard(self)
            self._stop_timer()
            super().connection_lost(error)

        def _is_between_requests(self) -> bool:
            return self.cycle is None or self.cycle.response_complete

        def _start_timer(self) -> None:
            seconds = head_seconds if self in admitted else min(head_seconds, REFUSAL_SECONDS)
            self._timer = self.loop.call_later(seconds, self.transport.close)

        def _stop_timer(self) -> None:
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None

    return Protocol


def _refusing(app: ASGIApp, max_connections: int) -> ASGIApp:
    """The app for a connection over the limit, which gets one answer."""

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_and_close(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"connection", b"close")]
            await send(message)

        if scope["path"] in ALWAYS_ANSWERED:
            await app(scope, receive, send_and_close)
            return
        # Closing with a body unread would reset the connection, and the answer could be lost.
        with anyio.move_on_after(REFUSAL_SECONDS):
            while (await receive()).get("more_body"):
                pass
        message = f"the server has its limit of {max_connections:,} connections; try again later"
        refusal = Refusal(503, message, code="too_many_connections", headers={"Retry-After": "1"})
        response = await error_response(Request(scope), refusal)
        await response(scope, receive, send_and_close)

    return answer
