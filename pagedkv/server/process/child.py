"""The program of the HTTP process. Its arguments are its end of the link, and the listener."""

import pickle
import signal
import socket
from types import FrameType
from typing import Any, NamedTuple

from pagedkv.server.app import create_app
from pagedkv.server.process.remote import Description, RemoteEngine
from pagedkv.server.serving import Server, collect_seldom

READY = b"!"
EXIT_INTERRUPTED = 128 + signal.SIGINT


class Job(NamedTuple):
    """The parent's first message. It sends no other until it has read `READY`."""

    description: Description
    app_options: dict[str, Any]
    server_options: dict[str, Any]


class ChildServer(Server):
    def __init__(self, job: Job, end: socket.socket) -> None:
        self._remote = engine = RemoteEngine(job.description)
        self._end = end
        super().__init__(create_app(engine, **job.app_options), engine, **job.server_options)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A supervisor may send SIGINT to both processes, and the second would end the drain."""
        if sig != signal.SIGINT:
            super().handle_exit(sig, frame)

    def interrupt(self, _number: int, frame: FrameType | None) -> None:
        """The parent passes a Ctrl-C on as SIGUSR1."""
        super().handle_exit(signal.SIGINT, frame)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._end.sendall(READY)
        await self._remote.connect(self._end, on_lost=self.stop_now)
        await super().startup(sockets)


def main(end_number: int, listener_number: int) -> int:
    end, listener = socket.socket(fileno=end_number), socket.socket(fileno=listener_number)
    # This takes seconds, for which the model is loading anyway.
    from transformers import PreTrainedTokenizerFast  # noqa: F401

    try:
        with end.makefile("rb") as file:
            server = ChildServer(pickle.load(file), end)
        server.stop_on_sigterm()
        signal.signal(signal.SIGUSR1, server.interrupt)
        collect_seldom()
        server.run([listener])
    except (EOFError, ConnectionError):  # the parent has ended, and has said why if it could
        return 1
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    return 0
