"""The program of a rank that rank 0 has started. It watches its parent before it imports torch."""

import os
import shutil
import threading
import time

POLL_SECONDS = 0.2


def main(parent: int, store_path: str, rank: int, size: int) -> None:
    folder = os.path.dirname(store_path)
    threading.Thread(target=_end_with, args=(parent, folder), daemon=True).start()

    import torch.distributed as dist

    from pagedkv.engine.ranks.follower import follow
    from pagedkv.engine.ranks.member import Job
    from pagedkv.engine.ranks.place import Place

    store = dist.FileStore(store_path)
    while (job := Job.find(store)) is None:
        time.sleep(POLL_SECONDS)
    follow(store, Place(rank, size, rank, size), job, lambda: _end_if_orphaned(parent, folder))
    os._exit(0)


def _end_with(parent: int, folder: str) -> None:
    """A pipe would not tell, since any process that the parent forks holds it open."""
    while True:
        _end_if_orphaned(parent, folder)
        time.sleep(POLL_SECONDS)


def _end_if_orphaned(parent: int, folder: str) -> None:
    if os.getppid() != parent:
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)
