"""Threads for calls that may never return."""

import queue
import threading
import weakref
from collections.abc import Callable

_Calls = queue.SimpleQueue[Callable[[], None] | None]


class Threads:
    """Like `ThreadPoolExecutor`, which would keep the process from ending while a call hangs."""

    def __init__(self, count: int) -> None:
        self._calls: _Calls = queue.SimpleQueue()
        for _ in range(count):
            name = "pagedkv-store"
            threading.Thread(target=_serve, args=[self._calls], name=name, daemon=True).start()
        self.close = weakref.finalize(self, self._calls.put, None)
        """Lets the threads end, after what is queued."""

    def __call__(self, call: Callable[[], None]) -> None:
        self._calls.put(call)


def _serve(calls: _Calls) -> None:
    while (call := calls.get()) is not None:
        call()
        del call  # or it would keep this thread's owner alive
    calls.put(None)
