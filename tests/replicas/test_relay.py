"""A reply crosses to another process only in pieces that an error could follow."""

import asyncio

import pytest

pytest.importorskip("starlette")

from pagedkv.ray.relay import Relay


def pieces_of(media_type, slices):
    async def app(scope, receive, send):
        headers = [(b"content-type", media_type)]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        for each in slices:
            await send({"type": "http.response.body", "body": each, "more_body": True})
            await asyncio.sleep(0)

    async def read():
        return [(piece.data, piece.is_last) async for piece in Relay(app).call({}, b"")]

    return asyncio.run(read())


def test_a_stream_goes_in_whole_events_and_any_other_reply_in_one_piece():
    slices = [b"data: a", b"b\n\n", b"data: c\n\n"]
    events = [(b"data: ab\n\n", False), (b"data: c\n\n", False), (b"", True)]
    assert pieces_of(b"text/event-stream; charset=utf-8", slices) == events
    assert pieces_of(b"application/json", slices) == [(b"".join(slices), True)]
