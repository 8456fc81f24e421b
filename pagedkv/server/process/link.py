"""Messages between two event loops, over a pair of sockets that no other process has."""

import asyncio
import contextlib
import pickle
import socket
import struct
from typing import Any

_LENGTH = struct.Struct("<Q")


class Link:
    """`send(name, ...)` on one side calls `on_<name>(...)` of the other's listener, in order."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._unsent: list[bytes] = []

    @classmethod
    async def open(cls, end: socket.socket) -> "Link":
        return cls(*await asyncio.open_connection(sock=end))

    def send(self, name: str, *arguments: Any) -> None:
        """All that is sent in one turn of the loop goes in one write."""
        message = pickle.dumps((name, arguments), pickle.HIGHEST_PROTOCOL)
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._write)
        self._unsent.append(message)

    async def listen(self, listener: object) -> None:
        """It returns when the other side has gone."""
        with contextlib.closing(self._writer):
            while (messages := await self._read()) is not None:
                for name, arguments in map(pickle.loads, messages):
                    getattr(listener, "on_" + name)(*arguments)

    async def _read(self) -> list[bytes] | None:
        try:
            [length] = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
            return pickle.loads(await self._reader.readexactly(length))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None

    def _write(self) -> None:
        data, self._unsent = pickle.dumps(self._unsent, pickle.HIGHEST_PROTOCOL), []
        if not self._writer.is_closing():
            self._writer.write(_LENGTH.pack(len(data)) + data)
