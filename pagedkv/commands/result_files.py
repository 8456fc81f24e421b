"""Files of results that stay readable however a run ends."""

import sys
from pathlib import Path


def backup_path(results: Path) -> Path:
    """Links are followed, so that /dev/stdout leads to the file that it was sent to."""
    return Path(f"{results.resolve()}.waiting")


def is_regular(path: Path | None) -> bool:
    """Whether this is, or will be, a file on a disk, and not a pipe or a device."""
    return path is not None and (path.is_file() or not path.exists())


class LineFile:
    """A new UTF-8 file, to which a line is added at once and whole, or not at all."""

    encoding = "utf-8"

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = path.open("wb", buffering=0)
        self._size = 0

    def write(self, line: str) -> None:
        rest = data = memoryview(line.encode())
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:  # a full disk takes part of a line
            if self._path.is_file():
                self._file.truncate(self._file.seek(self._size))
            raise OSError(error.errno, error.strerror, str(self._path)) from None
        self._size += len(data)

    def flush(self) -> None:
        """Nothing is buffered."""

    def close(self) -> None:
        self._file.close()


class Backup:
    """A second file, for results that wait for earlier ones and so would be lost to SIGKILL.

    It is made when it is first needed. If it cannot be written, the run says so and goes on.
    """

    def __init__(self, results: Path) -> None:
        self.path = backup_path(results)
        self.indices: set[int] = set()  # of the results in it
        self._file: LineFile | None = None
        self._has_failed = False
        try:
            self.path.unlink(missing_ok=True)  # it went with the results that are being replaced
        except OSError as error:
            self._give_up(error)

    def write(self, index: int, line: str) -> None:
        if self._has_failed:
            return
        try:
            self._file = self._file or LineFile(self.path)
            self._file.write(line)
            self.indices.add(index)
        except OSError as error:
            self._give_up(error)

    def close(self, *, keep: bool) -> None:
        if self._file is not None:
            self._file.close()
            if not keep:
                self.path.unlink(missing_ok=True)

    def _give_up(self, error: OSError) -> None:
        self._has_failed = True
        print(
            f"pagedkv: warning: {self.path}: {error.strerror}; "
            "results that finish early are held only in memory until their turn",
            file=sys.stderr,
        )
