"""End a wait when something else happens first."""

import asyncio
import contextlib
from collections.abc import Coroutine, Iterator
from typing import Any

import anyio


@contextlib.contextmanager
def until(event: Coroutine[Any, Any, None]) -> Iterator[anyio.CancelScope]:
    """Leave the block as soon as `event` has returned. If it raises, so does the block.

    A task group would do that at a higher cost, which counts when many requests come at once.
    """

    def leave(task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            scope.cancel()

    with anyio.CancelScope() as scope:
        watcher = asyncio.create_task(event)
        watcher.add_done_callback(leave)
        try:
            yield scope
        finally:
            watcher.cancel()
    if scope.cancelled_caught:
        watcher.result()
