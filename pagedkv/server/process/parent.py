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
from pagedkv.server.serving import collect_seldom

_PROGRAM = """
import sys
_, end, listener, *sys.path[:] = sys.argv
from pagedkv.server.process.child import main
sys.exit(main(int(end), int(listener)))
"""


class HTTPProcess:
    """Start it before the model is loaded, so that its imports take no time of their own."""

    def __init__(self, listener: socket.socket) -> None:
        """`listener` becomes the child's, so that it closes when the child takes no more."""
        self._end, far_end = socket.socketpair()
        with far_end, listener:
            numbers = [far_end.fileno(), listener.fileno()]
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *map(str, numbers), *sys.path],
                stdin=subprocess.DEVNULL,
                pass_fds=numbers,
                env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
                start_new_session=True,  # or it would hear each Ctrl-C twice
            )

    def serve(
        self,
        engine: AsyncLLMEngine,
        app_options: dict[str, Any],
        server_options: dict[str, Any],
        on_ready: Callable[[], None],
    ) -> None:
        """It returns after SIGTERM, and raises `KeyboardInterrupt` after Ctrl-C."""
        if self._hand_over(Job(Description.of(engine), app_options, server_options)):
            collect_seldom()
            signal.signal(signal.SIGTERM, self._pass_on)
            earlier = signal.signal(signal.SIGINT, self._pass_on)
            try:
                on_ready()
                asyncio.run(host(engine, self._end))
                self._process.wait()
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

    def _pass_on(self, number: int, _frame: object) -> None:
        self._process.send_signal(number)
