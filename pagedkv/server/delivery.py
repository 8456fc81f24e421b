"""Send a reply as it is generated, for as long as the client listens."""

from collections.abc import AsyncIterator

import anyio
from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from pagedkv.engine.stream import OutputStream
from pagedkv.errors import EngineStoppedError
from pagedkv.server.encoding import in_slices, to_json
from pagedkv.server.errors import error_response
from pagedkv.server.metrics import Stopwatch
from pagedkv.server.replies import Reply

# Neither a cache nor nginx should hold events back.
EVENT_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
CLIENT_HAS_LEFT = 499  # nginx's status for it


class Delivery(Response):
    """Owns `stream`, and closes it however the exchange ends, which aborts what is unfinished.

    A failed write is not enough to notice a disconnect: a request that is queued, or not
    streamed, writes nothing for a long time.
    """

    def __init__(
        self, stream: OutputStream, reply: Reply, stopwatch: Stopwatch, *, as_events: bool
    ) -> None:
        super().__init__()
        self._stream = stream
        self._reply = reply
        self._stopwatch = stopwatch
        self._as_events = as_events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Nobody gets this one, but a host app's middleware raises if there is no response at all.
        whole = Response(status_code=CLIENT_HAS_LEFT)
        with self._stream:
            async with anyio.create_task_group() as group:
                group.start_soon(_cancel_on_disconnect, receive, group.cancel_scope)
                if self._as_events:
                    events = StreamingResponse(
                        self._events(), headers=EVENT_HEADERS, media_type="text/event-stream"
                    )
                    await events.stream_response(send)
                else:
                    whole = await self._whole(scope)
                group.cancel_scope.cancel()
        if isinstance(whole, StreamingResponse):
            await whole.stream_response(send)
        elif not self._as_events:
            await whole(scope, receive, send)

    async def _whole(self, scope: Scope) -> Response:
        try:
            async for final in self._stream:
                self._stopwatch.observe(final)
                await self._reply.note(final)
        except EngineStoppedError as error:
            return await error_response(Request(scope), error)
        slices = [each async for each in in_slices(to_json(self._reply.whole()))]
        if len(slices) == 1:
            return Response(slices[0], media_type="application/json")
        headers = {"Content-Length": str(sum(map(len, slices)))}
        return StreamingResponse(in_slices(slices), headers=headers, media_type="application/json")

    async def _events(self) -> AsyncIterator[bytes]:
        try:
            async for delta in self._stream:
                self._stopwatch.observe(delta)
                await self._reply.note(delta)
                async for data in in_slices(self._reply.events(delta)):
                    yield data
        except EngineStoppedError as error:  # the status has been sent
            yield b"".join(self._reply.error_events(error))
        else:
            yield b"".join(self._reply.last_events())


async def _cancel_on_disconnect(receive: Receive, cancel_scope: anyio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    cancel_scope.cancel()
