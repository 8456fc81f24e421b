"""Start the HTTP process, pass signals on to it, and end when it does."""

import asyncio
import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from pagedkv.engine.async_engine import AsyncLLMEngine
from pagedkv.errors import PagedKVError
from pagedkv.server.process.child import EXIT_INTERRUPTED, READY, Job
from pagedkv.server.process.host import host
from pagedkv.server.process.remote import Description

_PROGRAM = """
import sys
_, end, listener, *sys.path[:] = sys.argv
from pagedkv.server.process.child import main
sys.exit(main(int(end), int(listener)))
"""


def can_be_copied(tokenizer: Any) -> bool:
    """Of two tokens with one id, a copy of the tokenizer would lose either."""
    if tokenizer is None:
        return True
    token_ids = tokenizer.backend_tokenizer.get_vocab(with_added_tokens=False).values()
    return len(set(token_ids)) == len(token_ids)


class HTTPProcess:
    """Start it before the model is loaded, so that its imports take no time of their own."""

    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._num_interrupts = 0
        self._end, far_end = socket.socketpair()
        with far_end:
            numbers = [far_end.fileno(), listener.fileno()]
            warnings = [f"-W{each}" for each in sys.warnoptions]
            self._process = subprocess.Popen(
                [sys.executable, *warnings, "-c", _PROGRAM, *map(str, numbers), *sys.path],
                pass_fds=numbers,
                env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
                start_new_session=True,  # a terminal's signals are for this process to handle
            )

    def serve(
        self,
        engine: AsyncLLMEngine,
        app_options: dict[str, Any],
        server_options: dict[str, Any],
        on_ready: Callable[[], None],
    ) -> None:
        """It returns after SIGTERM, and raises `KeyboardInterrupt` after Ctrl-C."""
        self._listener.close()  # or the port would stay open while the child drains
        if self._hand_over(Job(Description.of(engine), app_options, server_options)):
            # This handler stays, so that another SIGTERM does not cut the engine's shutdown short.
            signal.signal(signal.SIGTERM, lambda *_: self._process.terminate())
            earlier = signal.signal(signal.SIGINT, self._interrupt)
            try:
                on_ready()
                asyncio.run(host(engine, self._end))
            finally:
                signal.signal(signal.SIGINT, earlier)
        if (status := self._process.wait()) == EXIT_INTERRUPTED:
            raise KeyboardInterrupt
        if status:
            how = f"by signal {-status}" if status < 0 else f"with status {status}"
            raise PagedKVError(f"the HTTP process has ended {how}")

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._end.close()

    def _hand_over(self, job: Job) -> bool:
        with contextlib.suppress(ConnectionError):
            self._end.sendall(pickle.dumps(job, pickle.HIGHEST_PROTOCOL))
            return self._end.recv(len(READY)) == READY
        return False

    def _interrupt(self, *_: object) -> None:
        """The first Ctrl-C begins the drain, the second ends it, and a third waits for nothing."""
        self._num_interrupts += 1
        if self._num_interrupts > 2:
            raise KeyboardInterrupt
        self._process.send_signal(signal.SIGUSR1)
