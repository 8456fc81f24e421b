"""A `KVStore` in a folder, which several processes can share."""

import contextlib
import os
import re
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from pagedkv.cache.checks import as_integer
from pagedkv.errors import InvalidArgumentError

DEFAULT_MAX_BYTES = 16 * 2**30
SHARE_AFTER_TRIMMING = 0.9  # so that not every write lists the folder
LOCK_SECONDS = 5.0
_BLOCK = re.compile(r"[0-9a-f]{64}\.kv")
_LOCK, _USAGE, _PARTIAL = "pagedkv.lock", "pagedkv.usage", "pagedkv.partial"


class FolderStore:
    """A file for each block. Past `max_bytes`, those that were used longest ago are removed.

    Readers take no lock, since a file gets its name only when it is whole. Writers take turns, and
    keep the folder's size in a file, which errs only upwards. Other files are left alone.
    """

    def __init__(self, path: str | os.PathLike[str], *, max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        from filelock import FileLock

        self.max_bytes = as_integer("max_bytes", max_bytes, low=1)
        if not os.fspath(path):
            raise InvalidArgumentError("kv_store is an empty path")
        self.path = Path(path).expanduser().absolute()
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()
        except (OSError, ValueError) as error:
            raise InvalidArgumentError(
                f"kv_store must be a folder that can be written, but {self.path} is not: {error}"
            ) from error
        self._lock = FileLock(self.path / _LOCK, timeout=LOCK_SECONDS, mode=0o600)

    def __contains__(self, name: str) -> bool:
        return self._file(name).is_file()

    def get(self, name: str) -> bytes | None:
        path = self._file(name)
        try:
            with path.open("rb") as file:
                # A checksum finds damage, but anyone who can write here could make one.
                if hasattr(os, "geteuid") and os.fstat(file.fileno()).st_uid != os.geteuid():
                    raise PermissionError(f"{path} belongs to another user")
                data = file.read()
        except FileNotFoundError:
            return None
        with contextlib.suppress(FileNotFoundError):
            os.utime(path)
        return data

    def put(self, name: str, data: bytes) -> None:
        path, partial = self._file(name), self.path / _PARTIAL
        if len(data) > self.max_bytes:
            raise ValueError(f"a block of {len(data):,} bytes is more than the folder may hold")
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)  # it may have been cleaned away
        with self._lock:
            usage = self._read_usage()
            if usage is None or usage + len(data) > self.max_bytes:
                usage = self._trim(len(data))
            try:
                _write(partial, b"%d\n" % (usage + len(data)))
                partial.replace(self.path / _USAGE)
                _write(partial, data)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)

    def touch(self, names: Iterable[str]) -> None:
        """Count those that are here as used now, one after the other."""
        # A file system's own clock is too coarse to keep their order.
        for moment, name in enumerate(names, start=time.time_ns()):
            with contextlib.suppress(FileNotFoundError):
                os.utime(self._file(name), ns=(moment, moment))

    def _file(self, name: str) -> Path:
        if not _BLOCK.fullmatch(f"{name}.kv"):
            raise InvalidArgumentError(f"name must be 64 hex digits, not {name!r}")
        return self.path / f"{name}.kv"

    def _read_usage(self) -> int | None:
        try:
            text = (self.path / _USAGE).read_bytes().strip()
        except FileNotFoundError:
            return None
        return int(text) if text.isdigit() and len(text) < 20 else None

    def _trim(self, room: int) -> int:
        """Make room for so many bytes, and return how many are then in use."""
        files = []
        for entry in list(os.scandir(self.path)):
            if _BLOCK.fullmatch(entry.name):
                with contextlib.suppress(FileNotFoundError):
                    files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.name))
        usage = sum(size for _, size, _ in files)
        if usage + room > self.max_bytes:
            for _, size, name in sorted(files):
                (self.path / name).unlink(missing_ok=True)
                usage -= size
                if usage + room <= SHARE_AFTER_TRIMMING * self.max_bytes:
                    break
        return usage


def _write(path: Path, data: bytes) -> None:
    path.unlink(missing_ok=True)  # a writer that was killed may have left it
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(data)
