"""Ranks that rank 0 starts itself. They meet through a file, in a folder that only the user has."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time

import torch
import torch.distributed as dist

from pagedkv.engine.ranks.place import Place

EXIT_SECONDS = 5
# Unlike multiprocessing, this does not run the user's script again. It imports nothing until it
# has rank 0's path, since its own begins with the working folder.
_PROGRAM = """
import sys
_, store_path, parent, rank, size, *sys.path[:] = sys.argv
from pagedkv.engine.ranks.child import main
main(int(parent), store_path, int(rank), int(size))
"""


class Children:
    def __init__(self, size: int) -> None:
        self.place = Place(0, size, 0, size)
        self._folder: str | None = None
        self.processes: dict[int, subprocess.Popen[bytes]] = {}

    def start(self) -> dist.Store:
        self._folder = tempfile.mkdtemp(prefix="pagedkv-ranks-")
        path, size = os.path.join(self._folder, "store"), self.place.size
        store = dist.FileStore(path)
        threads = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // size))}
        for rank in range(1, size):
            arguments = map(str, [path, os.getpid(), rank, size, *sys.path])
            self.processes[rank] = subprocess.Popen(
                # Rank 0 gives the same warnings.
                [sys.executable, "-W", "ignore", "-c", _PROGRAM, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=2,  # the parent's may be carrying results
                env=threads | dict(os.environ),
                start_new_session=True,  # Ctrl-C is for rank 0 alone
            )
        return store

    def ended(self) -> str | None:
        """What has become of a rank that is gone."""
        for rank, process in self.processes.items():
            if (status := process.poll()) is not None:
                how = f"by signal {-status}" if status < 0 else f"with status {status}"
                return f"rank {rank} has ended {how}"
        return None

    def kill(self) -> None:
        for process in self.processes.values():
            process.kill()
        deadline = time.monotonic() + EXIT_SECONDS
        for process in self.processes.values():
            with contextlib.suppress(subprocess.TimeoutExpired):  # a driver may hold it up
                process.wait(max(0, deadline - time.monotonic()))

    def close(self) -> None:
        self.kill()
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
