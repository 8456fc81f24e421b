"""Collects the outputs of all requests, so that those of a step cross the link as one message.

A stream and a task's turn for each output would cost the engine's interpreter a tenth more.
"""

import asyncio
import threading
from collections.abc import Collection

from pagedkv.engine.outputs import Pause, RequestOutput
from pagedkv.engine.stream import Waiter
from pagedkv.errors import EngineStoppedError
from pagedkv.server.process.packing import Packed, pack


class Outbox:
    """The engine's thread fills it, and one task empties it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: list[tuple[Outlet, RequestOutput | EngineStoppedError]] = []
        self._waiter: Waiter | None = None

    def put(self, outlet: "Outlet", entry: RequestOutput | EngineStoppedError) -> Waiter | None:
        with self._lock:
            self._entries.append((outlet, entry))
            waiter, self._waiter = self._waiter, None
        return waiter

    async def wait(self) -> None:
        waiter = None
        with self._lock:
            if not self._entries:
                waiter = self._waiter = asyncio.get_running_loop().create_future()
        await (waiter or asyncio.sleep(0))

    def take(self, pause_until: float) -> tuple[list[tuple[int, Packed]], bool]:
        """The outputs with their calls' keys, and whether a request has ended among them."""
        with self._lock:
            entries, self._entries = self._entries, []
        packed, has_ending = [], False
        for outlet, entry in entries:
            if isinstance(entry, EngineStoppedError):
                outlet.error = entry
                outlet.has_ended.set()
            else:
                if (values := outlet.note(entry, pause_until)) is not None:
                    packed.append((outlet.key, values))
                has_ending |= entry.finished
        return packed, has_ending


class Outlet:
    """The `Sink` for the requests of one call. If `is_bulky`, it keeps its outputs in `held`."""

    def __init__(
        self, outbox: Outbox, key: int, request_ids: Collection[str], *, is_bulky: bool
    ) -> None:
        self.key = key
        self.pause = Pause()
        self.has_ended = asyncio.Event()
        self.error: EngineStoppedError | None = None
        self.held: list[RequestOutput] = []
        self._is_bulky = is_bulky
        self._outbox = outbox
        self._unseen = set(request_ids)
        self._num_unfinished = len(request_ids)
        self._may_pause = len(request_ids) == 1  # as in `Delivery`

    def put(self, output: RequestOutput) -> Waiter | None:
        return self._outbox.put(self, output)

    def fail(self, error: EngineStoppedError) -> Waiter | None:
        return self._outbox.put(self, error)

    def note(self, output: RequestOutput, pause_until: float) -> Packed | None:
        is_first = output.request_id in self._unseen
        self._unseen.discard(output.request_id)
        if output.finished:
            self._num_unfinished -= 1
            if not self._num_unfinished:
                self.has_ended.set()
        elif self._may_pause:
            self.pause.until = pause_until
        if self._is_bulky:
            self.held.append(output)
            return None
        return pack(output, is_first=is_first)
