"""Write JSON a slice at a time, so that a large reply does not hold up the event loop."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Any

import pydantic_core

SLICE_BYTES = 2**14  # about a millisecond of work, if they are logprobs
_GAP = secrets.token_hex(16)  # stands where a lazy list goes; no client can know it
_QUOTED_GAP = f'"{_GAP}"'.encode()


class LazyList:
    """A list whose items are made only as they are written."""

    def __init__(self, items: Iterable[Any]) -> None:
        self.items = items


def to_json(value: Any, *, ensure_ascii: bool = False) -> Iterator[bytes]:
    """`value` in pieces. It may hold a `LazyList` at any depth."""
    lists: list[LazyList] = []

    def leave_gap(lazy: LazyList) -> str:
        lists.append(lazy)
        return _GAP

    whole = pydantic_core.to_json(value, ensure_ascii=ensure_ascii, fallback=leave_gap)
    if not lists:
        yield whole
        return
    head, *tails = whole.split(_QUOTED_GAP)
    yield head
    for lazy, tail in zip(lists, tails, strict=True):
        yield b"["
        for index, item in enumerate(lazy.items):
            if index:
                yield b","
            yield from to_json(item, ensure_ascii=ensure_ascii)
        yield b"]" + tail


def to_event(value: Any) -> Iterator[bytes]:
    """A server-sent event. It is ASCII, since some clients also end lines at U+0085 and U+2028."""
    yield b"data: "
    yield from to_json(value, ensure_ascii=True)
    yield b"\n\n"


class EventTemplate:
    """Events that differ only in one text, and so are written but for that text only once."""

    def __init__(self, make: Callable[[str], Any]) -> None:
        self._head, self._tail = b"".join(to_event(make(_GAP))).split(_QUOTED_GAP)

    def fill(self, text: str) -> bytes:
        return self._head + pydantic_core.to_json(text, ensure_ascii=True) + self._tail


async def in_slices(pieces: Iterable[bytes]) -> AsyncIterator[bytes]:
    """Join `pieces` into slices, and let other tasks run after each full one.

    Threads would not do better: they share the interpreter, and a few large replies would take
    all of a pool.
    """
    data = bytearray()
    for piece in pieces:
        data += piece
        if len(data) >= SLICE_BYTES:
            yield bytes(data)
            data.clear()
            await asyncio.sleep(0)
    if data:
        yield bytes(data)
