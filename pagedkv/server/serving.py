"""Run an app under uvicorn until a signal comes, then let its requests finish."""

import asyncio
import gc
import signal
import socket
import sys
import threading
import time
from types import FrameType

import uvicorn
from fastapi import FastAPI

from pagedkv.errors import InvalidArgumentError
from pagedkv.server.app import DEFAULT_UPLOAD_TIMEOUT
from pagedkv.server.connections import limited_protocol
from pagedkv.server.served import ServedEngine

BACKLOG = 2048
DEFAULT_MAX_CONNECTIONS = 8192  # twice the default queue, so that idle ones leave it room
SPARE_FILES = 256  # the fewest that are left for the model, the logs and refusals
FAREWELL_SECONDS = 5  # for telling the clients of requests that were cut short
# Longer than the 5 s for which OpenAI's client keeps a connection, so it never finds one closing.
KEEP_ALIVE_SECONDS = 75
# Requests leave no cycles, but by default a burst of them has the collector walk those in flight
# again and again, while the GPU waits. A stream has about a hundred objects.
GC_THRESHOLDS = (50_000, 10, 10)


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


def make_room_for(max_connections: int | None) -> int:
    """Raise the limit on open files as far as needed. The default is as many as it allows."""
    if max_connections is not None and max_connections < 1:
        raise InvalidArgumentError(f"--max-connections must be at least 1, not {max_connections}")
    count = max_connections or DEFAULT_MAX_CONNECTIONS
    if sys.platform == "win32":  # it has no such limit
        return count
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard != resource.RLIM_INFINITY and count + SPARE_FILES > hard:
        count = max(1, hard - SPARE_FILES)
        if max_connections is not None:
            raise InvalidArgumentError(
                f"--max-connections must be at most {count:,} while ulimit -Hn is {hard:,}"
            )
    if soft != resource.RLIM_INFINITY:
        wanted = count + BACKLOG  # those that are being refused need files too
        most = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))
    return count


def collect_seldom() -> None:
    """For a process that has loaded all that it needs."""
    gc.collect()
    gc.freeze()  # or each full collection walks all of torch and transformers, while streams wait
    gc.set_threshold(*GC_THRESHOLDS)


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    """On SIGTERM or SIGINT it takes no new requests, and gives the others `drain_seconds`."""

    def __init__(
        self,
        app: FastAPI,
        engine: ServedEngine,
        *,
        drain_seconds: int,
        access_log: bool,
        max_connections: int = DEFAULT_MAX_CONNECTIONS,
        upload_timeout: float = DEFAULT_UPLOAD_TIMEOUT,
    ) -> None:
        config = uvicorn.Config(
            app,
            http=limited_protocol(max_connections, upload_timeout),
            lifespan="off",
            ws="none",
            access_log=access_log,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=drain_seconds + 2 * FAREWELL_SECONDS,
        )
        super().__init__(config)
        self._engine = engine
        self._drain_seconds = drain_seconds
        self._is_hurried = False

    def stop_on_sigterm(self) -> None:
        """uvicorn raises a signal again once it has drained, which by default ends the process."""
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "should_exit", True))

    def stop_now(self) -> None:
        """Stop with no time for draining."""
        self.should_exit = self._is_hurried = True

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second Ctrl-C ends the drain. uvicorn's way, with tracebacks, is left for a third."""
        if sig == signal.SIGINT and self.should_exit and not self._is_hurried:
            self._is_hurried = True
        else:
            super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        ending = asyncio.create_task(self._end_the_drain())
        try:
            await super().shutdown(sockets)
        finally:
            ending.cancel()

    async def _end_the_drain(self) -> None:
        """See that each request ends by itself. uvicorn would cancel it, with a traceback."""
        deadline = time.monotonic() + self._drain_seconds
        while time.monotonic() < deadline and not self._is_hurried:
            await asyncio.sleep(0.1)
        # This gives each request that is left a proper error. It waits, so not in the loop.
        threading.Thread(target=self._engine.shutdown).start()
        await asyncio.sleep(FAREWELL_SECONDS)
        for connection in list(self.server_state.connections):  # those that do not read
            connection.transport.abort()
