"""Threads for calls that may never return."""

import queue
import threading
import time
import weakref
from collections.abc import Callable

CLOSE_SECONDS = 1

_Calls = queue.SimpleQueue[Callable[[], None] | None]


class Threads:
    """Like `ThreadPoolExecutor`, which would keep the process from ending while a call hangs."""

    def __init__(self, count: int) -> None:
        self._calls: _Calls = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=_serve, args=[self._calls], name="pagedkv-store", daemon=True)
            for _ in range(count)
        ]
        for thread in self._threads:
            thread.start()
        weakref.finalize(self, self._calls.put, None)

    def close(self) -> None:
        """Let the threads end after what is queued, and wait a little for that.

        One that is still freeing a tensor when the interpreter exits would abort the process.
        """
        self._calls.put(None)
        end = time.monotonic() + CLOSE_SECONDS
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0, end - time.monotonic()))

    def __call__(self, call: Callable[[], None]) -> None:
        self._calls.put(call)


def _serve(calls: _Calls) -> None:
    while (call := calls.get()) is not None:
        call()
        del call  # or it would keep this thread's owner alive
    calls.put(None)
