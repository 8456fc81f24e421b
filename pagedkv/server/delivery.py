"""Send a reply as it is generated, for as long as the client listens."""

from collections.abc import Awaitable, Callable

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from pagedkv.engine.outputs import RequestOutput
from pagedkv.engine.stream import OutputStream, copy_of
from pagedkv.errors import ConstraintError, EngineStoppedError
from pagedkv.server.encoding import in_slices, to_json
from pagedkv.server.errors import error_response
from pagedkv.server.metrics import Stopwatch
from pagedkv.server.pacing import Pace
from pagedkv.server.replies import Reply
from pagedkv.server.watching import until

EVENT_HEADERS = (
    (b"cache-control", b"no-cache"),  # neither a cache nor nginx should hold events back
    (b"x-accel-buffering", b"no"),
    (b"content-type", b"text/event-stream; charset=utf-8"),
)
CLIENT_HAS_LEFT = 499  # nginx's status for it


class Delivery(Response):
    """Owns `stream`, and closes it however the exchange ends, which aborts what is unfinished.

    A failed write is not enough to notice a disconnect: a request that is queued, or not
    streamed, writes nothing for a long time.
    """

    def __init__(
        self,
        stream: OutputStream,
        reply: Reply,
        stopwatch: Stopwatch,
        *,
        pace: Pace | None,
        pin: Callable[[], Awaitable[int]] | None,
    ) -> None:
        """With a `pace` the reply goes out as events. `pin` is awaited after the last output."""
        super().__init__()
        self._stream = stream
        self._reply = reply
        self._stopwatch = stopwatch
        self._pace = pace
        self._pin = pin

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Nobody gets this one, but a host app's middleware raises if there is no response at all.
        whole = Response(status_code=CLIENT_HAS_LEFT)
        with self._stream, until(_disconnect(receive)):
            if self._pace is not None:
                with self._pace.counting(self):
                    await self._send_events(self._pace, send)
            else:
                whole = await self._whole(scope)
        if isinstance(whole, StreamingResponse):
            await whole.stream_response(send)
        elif self._pace is None:
            await whole(scope, receive, send)

    async def _note(self, output: RequestOutput) -> None:
        if output.error is not None:
            raise copy_of(output.error)  # the original's traceback would refer back to `output`
        self._stopwatch.observe(output)
        await self._reply.note(output)

    async def _keep_prompts(self) -> None:
        if self._pin is not None:
            self._reply.num_pinned_tokens = await self._pin()

    async def _whole(self, scope: Scope) -> Response:
        try:
            async for final in self._stream:
                await self._note(final)
            await self._keep_prompts()
        except (ConstraintError, EngineStoppedError) as error:
            return await error_response(Request(scope), error)
        slices = [each async for each in in_slices(to_json(self._reply.whole()))]
        if len(slices) == 1:
            return Response(slices[0], media_type="application/json")
        headers = {"Content-Length": str(sum(map(len, slices)))}
        return StreamingResponse(in_slices(slices), headers=headers, media_type="application/json")

    async def _send_events(self, pace: Pace, send: Send) -> None:
        """It calls `send` itself, since a generator in between would slow each event."""
        await send({"type": "http.response.start", "status": 200, "headers": [*EVENT_HEADERS]})
        try:
            async for delta in self._stream:
                await self._note(delta)
                if event := self._reply.plain_event(delta):
                    await send({"type": "http.response.body", "body": event, "more_body": True})
                else:
                    async for data in in_slices(self._reply.events(delta)):
                        await send({"type": "http.response.body", "body": data, "more_body": True})
                # With several prompts, each pause would hold up the others' outputs too.
                if len(self._reply.prompts) == 1 and not delta.finished and (seconds := pace.pause):
                    await self._stream.rest(seconds)
            await self._keep_prompts()
        except (ConstraintError, EngineStoppedError) as error:  # the status has been sent
            last = self._reply.error_events(error)
        else:
            last = self._reply.last_events()
        await send({"type": "http.response.body", "body": b"".join(last), "more_body": False})


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
