"""Turn the signals that end a job into an exception, which waits while results are written."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

# Ctrl-C, `kill`, a closed terminal, and the notices that batch systems give before a time limit.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGALRM")
_DEFAULT_HANDLERS = (signal.SIG_DFL, signal.default_int_handler)


class Stopped(BaseException):
    """What `KeyboardInterrupt` is for Ctrl-C, for the other signals."""

    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}")
        self.exit_status = 128 + number


class StopSignals:
    """Inside `held()`, a signal takes effect only in `allowed()`, or at the end.

    If the work `may_block`, as a write to a pipe does, a second signal does not wait.
    """

    def __init__(self, *, may_block: bool) -> None:
        self._may_block = may_block
        self._is_allowed = False
        self._received: int | None = None

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with contextlib.ExitStack() as handlers:
            for number in _unclaimed_signals():
                handlers.callback(signal.signal, number, signal.signal(number, self._receive))
            yield
        self.raise_if_received()

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        try:
            self._is_allowed = True
            self.raise_if_received()
            yield
        finally:
            self._is_allowed = False

    def _receive(self, number: int, frame: FrameType | None) -> None:
        is_repeated, self._received = self._received is not None, number
        if self._is_allowed or (is_repeated and self._may_block):
            self._is_allowed = False
            self.raise_if_received()

    def raise_if_received(self) -> None:
        if self._received is not None:
            raise KeyboardInterrupt if self._received == signal.SIGINT else Stopped(self._received)


def _unclaimed_signals() -> list[signal.Signals]:
    """One that is ignored, as under `nohup`, or that a host program handles, is left alone."""
    if threading.current_thread() is not threading.main_thread():
        return []
    known = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
    return [number for number in known if signal.getsignal(number) in _DEFAULT_HANDLERS]
