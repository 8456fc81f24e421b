"""Carries outputs from the engine's thread to a reader in an event loop."""

import asyncio
import collections
import contextlib
import threading
import time
from collections.abc import Callable, Iterable
from typing import Protocol

from pagedkv.engine.outputs import CompletionOutput, Pause, RequestOutput
from pagedkv.errors import EngineStoppedError, PagedKVError

Waiter = asyncio.Future[None]


class Sink(Protocol):
    """Where the engine's thread leaves outputs. It passes what it gets back to `wake`."""

    pause: Pause

    def put(self, output: RequestOutput) -> Waiter | None: ...

    def fail(self, error: EngineStoppedError) -> Waiter | None: ...


class OutputStream:
    """The outputs of requests that were submitted together, for one reader.

    Each request has at most one unread output, into which newer ones are merged. So the engine
    never waits for the reader. Leaving a `with` block on the stream closes it.
    """

    def __init__(
        self, num_requests: int, *, is_delta: bool, on_close: Callable[[], object]
    ) -> None:
        self.pause = Pause()  # shared with the requests
        self._is_delta = is_delta
        self._on_close: Callable[[], object] | None = on_close
        self._lock = threading.Lock()
        self._num_unfinished = num_requests
        self._unread: collections.OrderedDict[str, _Unread] = collections.OrderedDict()
        self._error: PagedKVError | None = None
        self._waiter: Waiter | None = None

    def __enter__(self) -> "OutputStream":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __aiter__(self) -> "OutputStream":
        return self

    async def __anext__(self) -> RequestOutput:
        waiter = None
        with self._lock:
            if self._num_unfinished and not self._unread and self._error is None:
                waiter = self._waiter = asyncio.get_running_loop().create_future()
        # Even a reader that always finds something has to let other tasks run.
        await (waiter or asyncio.sleep(0))
        with self._lock:
            if self._unread:
                return self._unread.popitem(last=False)[1].take()
            if self._num_unfinished and self._error is not None:
                raise copy_of(self._error)
        raise StopAsyncIteration

    @property
    def is_running(self) -> bool:
        """Whether the engine owes it more outputs."""
        return self._num_unfinished > 0

    async def rest(self, seconds: float) -> None:
        """Sleep, and spare the engine the outputs that would only be merged meanwhile."""
        self.pause.until = time.monotonic() + seconds
        try:
            await asyncio.sleep(seconds)
        finally:  # it may be cancelled
            self.pause.until = 0.0

    def close(self) -> None:
        """End the stream, and abort its unfinished requests."""
        with self._lock:
            was_running, self._num_unfinished = self._num_unfinished > 0, 0
            self._unread.clear()
            waiter = self._take_waiter()
            on_close, self._on_close = self._on_close, None  # it refers back to this stream
        wake([waiter])
        if was_running and on_close is not None:
            on_close()

    def put(self, output: RequestOutput) -> Waiter | None:
        with self._lock:
            if not self._num_unfinished:
                return None
            earlier = self._unread.get(output.request_id)
            if earlier is not None and self._is_delta:
                earlier.merge(output)
            else:
                self._unread[output.request_id] = _Unread(output)
            self._num_unfinished -= output.finished
            return self._take_waiter()

    def fail(self, error: PagedKVError) -> Waiter | None:
        """The reader gets `error` after what it has yet to read."""
        with self._lock:
            self._error = error
            return self._take_waiter()

    def _take_waiter(self) -> Waiter | None:
        waiter, self._waiter = self._waiter, None
        return waiter


def wake(waiters: Iterable[Waiter | None]) -> None:
    """Wake readers from any thread, with one system call for each loop."""
    by_loop = collections.defaultdict(list)
    for waiter in filter(None, waiters):
        by_loop[waiter.get_loop()].append(waiter)
    for loop, group in by_loop.items():
        with contextlib.suppress(RuntimeError):  # the loop is closed, so nobody is reading
            loop.call_soon_threadsafe(_resolve, group)


def copy_of(error: PagedKVError) -> PagedKVError:
    """One exception raised again and again would collect the frames of all who saw it."""
    copy = type(error)(*error.args)
    copy.__cause__ = error.__cause__
    return copy


class _Unread:
    """A request's output, into which later deltas are merged at a cost that is their own size."""

    __slots__ = ("_merged", "_output")

    def __init__(self, output: RequestOutput) -> None:
        self._output = output
        self._merged: dict[int, tuple[CompletionOutput, list[str]]] = {}  # with the text in pieces

    def merge(self, delta: RequestOutput) -> None:
        if not self._merged:
            self._merged = {each.index: (each, [each.text]) for each in self._output.outputs}
        for later in delta.outputs:
            earlier, pieces = self._merged.setdefault(later.index, (later, []))
            pieces.append(later.text)
            if earlier is not later:
                _extend(earlier, later)
        self._output.finished, self._output.error = delta.finished, delta.error

    def take(self) -> RequestOutput:
        if self._merged:
            for completion, pieces in self._merged.values():
                completion.text = "".join(pieces)
            self._output.outputs = [self._merged[index][0] for index in sorted(self._merged)]
        return self._output


def _extend(earlier: CompletionOutput, later: CompletionOutput) -> None:
    earlier.token_ids += later.token_ids
    if earlier.logprobs is not None and later.logprobs is not None:
        earlier.logprobs += later.logprobs
    earlier.cumulative_logprob = later.cumulative_logprob
    earlier.finish_reason, earlier.stop_reason = later.finish_reason, later.stop_reason


def _resolve(waiters: list[Waiter]) -> None:
    for waiter in waiters:
        if not waiter.cancelled():
            waiter.set_result(None)
