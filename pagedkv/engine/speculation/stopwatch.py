"""The time that the device takes for some work, measured without waiting for it."""

import time

import torch


class Stopwatch:
    """Starts behind all that is queued on `stream`. A CPU has no stream, and works at once."""

    def __init__(self, stream: torch.cuda.Stream | None) -> None:
        self._stream = stream
        self._began = self._ended = time.perf_counter()
        self._start = self._end = self._record()

    def stop(self) -> torch.cuda.Event | None:
        """The event after which `seconds` is known."""
        self._ended, self._end = time.perf_counter(), self._record()
        return self._end

    def seconds(self) -> float:
        if self._start is None or self._end is None:
            return self._ended - self._began
        return self._start.elapsed_time(self._end) / 1000

    def _record(self) -> torch.cuda.Event | None:
        if self._stream is None:
            return None
        event = torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event
