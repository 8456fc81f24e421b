"""Call an ASGI app with a whole request, and give its reply in pieces that can cross processes."""

import asyncio
from collections.abc import AsyncGenerator
from typing import NamedTuple

from starlette.types import ASGIApp, Message, Scope

_PLAIN_KEYS = ("type", "http_version", "method", "scheme", "root_path", "path", "query_string")


class Piece(NamedTuple):
    """A whole reply, or a stream's head or whole events. So an error can follow any of them."""

    status: int
    headers: list[tuple[bytes, bytes]]
    data: bytes
    is_last: bool


def portable(scope: Scope) -> Scope:
    return {key: scope[key] for key in (*_PLAIN_KEYS, "headers") if key in scope}


class Relay:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._tasks: set[asyncio.Future[None]] = set()  # the loop holds them only weakly

    async def call(self, scope: Scope, body: bytes) -> AsyncGenerator[Piece, None]:
        """If the reader leaves, the app hears of it as of a client that has disconnected."""
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        outbox: asyncio.Queue[Message | None] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        task = asyncio.ensure_future(self._app(scope, inbox.get, outbox.put))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: outbox.put_nowait(None))
        try:
            data = bytearray()
            while (message := await outbox.get()) is not None:
                if message["type"] == "http.response.start":
                    status, headers = message["status"], list(message["headers"])
                    is_stream = b"text/event-stream" in dict(headers).get(b"content-type", b"")
                data += message.get("body", b"")
                # A piece costs a call of Ray's, so it takes all the events that are ready.
                is_whole = data.endswith(b"\n\n") or (not data and "status" in message)
                if is_stream and is_whole and outbox.empty():
                    yield Piece(status, headers, bytes(data), is_last=False)
                    data.clear()
            task.result()
            yield Piece(status, headers, bytes(data), is_last=True)
        finally:
            inbox.put_nowait({"type": "http.disconnect"})
