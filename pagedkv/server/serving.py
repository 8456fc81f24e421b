"""Run an app under uvicorn until a signal comes, then let its requests finish."""

import asyncio
import signal
import socket
import threading
from types import FrameType

import uvicorn
from fastapi import FastAPI

from pagedkv.engine.async_engine import AsyncLLMEngine
from pagedkv.errors import InvalidArgumentError

BACKLOG = 2048
FAREWELL_SECONDS = 5  # for telling the clients of requests that were cut short
# Longer than the 5 s for which OpenAI's client keeps a connection, so it never finds one closing.
KEEP_ALIVE_SECONDS = 75


def bind(host: str, port: int) -> socket.socket:
    """A socket that refuses connections until `listen`, as a server that is loading should."""
    if not 0 <= port < 2**16:
        raise InvalidArgumentError(f"port must be from 0 to 65535, not {port}")
    if not host:
        raise InvalidArgumentError("host is empty; use 0.0.0.0 for every interface")
    listener = None
    try:
        family, kind, protocol, _, address = min(
            socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)  # IPv4, if the name has both
        )
        listener = socket.socket(family, kind, protocol)  # asyncio sets TCP_NODELAY by `protocol`
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener is not None:
            listener.close()
        raise InvalidArgumentError(f"cannot listen on {host}:{port}: {error}") from None
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    """On SIGTERM or SIGINT it takes no new requests, and gives the others `drain_seconds`."""

    def __init__(
        self, app: FastAPI, engine: AsyncLLMEngine, *, drain_seconds: int, access_log: bool
    ) -> None:
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            access_log=access_log,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=drain_seconds + FAREWELL_SECONDS,
        )
        super().__init__(config)
        self._engine = engine
        self._drain_seconds = drain_seconds
        self._is_hurried = False

    def stop_on_sigterm(self) -> None:
        """uvicorn raises a signal again once it has drained, which by default ends the process."""
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "should_exit", True))

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second Ctrl-C ends the drain. uvicorn's way, with tracebacks, is left for a third."""
        if sig == signal.SIGINT and self.should_exit and not self._is_hurried:
            self._is_hurried = True
            threading.Thread(target=self._engine.shutdown).start()
        else:
            super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Stopping the engine gives each request that is left a proper error.
        asyncio.get_running_loop().call_later(self._drain_seconds, self._engine.shutdown)
        await super().shutdown(sockets)
