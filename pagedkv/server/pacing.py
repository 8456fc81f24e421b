"""Send fewer events when there are many streams, each with more tokens.

An event costs the interpreter several times as much as the engine spends on a token. Without a
pause the event loop would take all the time that it can get, and leave the GPU waiting for steps.
"""

import contextlib
from collections.abc import Iterator

EVENTS_PER_SECOND = 2500  # of all streams together
SHORTEST_PAUSE = 0.002  # a timer is no more exact than this
LONGEST_PAUSE = 0.05  # text still seems to flow


class Pace:
    """Counts one app's streams."""

    def __init__(self) -> None:
        self._streams: set[object] = set()

    @contextlib.contextmanager
    def counting(self, stream: object) -> Iterator[None]:
        self._streams.add(stream)
        try:
            yield
        finally:
            self._streams.remove(stream)

    @property
    def pause(self) -> float:
        """The seconds that a stream waits after an event. Meanwhile its tokens are merged."""
        seconds = len(self._streams) / EVENTS_PER_SECOND
        return 0.0 if seconds < SHORTEST_PAUSE else min(seconds, LONGEST_PAUSE)
