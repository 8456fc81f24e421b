"""Collects the outputs of all requests, so that those of a step cross the link as one message.

A stream and a task's turn for each output would cost the engine's interpreter a tenth more.
"""

import asyncio
import dataclasses
import operator
import threading
from collections.abc import Callable, Collection
from typing import Any

from pagedkv.engine.outputs import CompletionOutput, Pause, RequestOutput
from pagedkv.engine.stream import Waiter
from pagedkv.errors import EngineStoppedError

Packed = tuple[Any, ...]  # tuples pickle several times as fast as dataclasses
Prompts = dict[str, tuple[str | None, list[int]]]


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
                packed.append((outlet.key, outlet.pack(entry, pause_until)))
                has_ending |= entry.finished
        return packed, has_ending


class Outlet:
    """The `Sink` for the requests of one call."""

    def __init__(self, outbox: Outbox, key: int, request_ids: Collection[str]) -> None:
        self.key = key
        self.pause = Pause()
        self.has_ended = asyncio.Event()
        self.error: EngineStoppedError | None = None
        self._outbox = outbox
        self._unseen = set(request_ids)
        self._num_unfinished = len(request_ids)
        self._may_pause = len(request_ids) == 1  # as in `Delivery`

    def put(self, output: RequestOutput) -> Waiter | None:
        return self._outbox.put(self, output)

    def fail(self, error: EngineStoppedError) -> Waiter | None:
        return self._outbox.put(self, error)

    def pack(self, output: RequestOutput, pause_until: float) -> Packed:
        """Only a request's first output takes the prompt along."""
        request_id, text, token_ids, prompt_logprobs, completions, *rest = _output_values(output)
        prompt = (text, token_ids) if request_id in self._unseen else None
        self._unseen.discard(request_id)
        if output.finished:
            self._num_unfinished -= 1
            if not self._num_unfinished:
                self.has_ended.set()
        elif self._may_pause:
            self.pause.until = pause_until
        return request_id, prompt, prompt_logprobs, [*map(_completion_values, completions)], rest


def unpack(packed: Packed, prompts: Prompts) -> RequestOutput:
    """`prompts` is where it keeps those of the call's requests."""
    request_id, prompt, prompt_logprobs, completions, rest = packed
    text, token_ids = prompts.setdefault(request_id, prompt)
    outputs = [CompletionOutput(*each) for each in completions]
    return RequestOutput(request_id, text, token_ids, prompt_logprobs, outputs, *rest)


def _values_of(kind: Any) -> Callable[[Any], Packed]:
    return operator.attrgetter(*(field.name for field in dataclasses.fields(kind)))


_completion_values = _values_of(CompletionOutput)
_output_values = _values_of(RequestOutput)
