"""Run a function as each rank of a gloo group, in processes of their own."""

import datetime
import itertools
import multiprocessing
import os
import time

import torch
import torch.distributed as dist

from pagedkv.attention.sharded import peers

PATIENCE = 120  # seconds, and well short of the group's own timeout, which no test may rely on
GROUP_TIMEOUT = datetime.timedelta(minutes=30)
PRELOADED = [  # slow imports, made once and not once a rank; torch.testing needs the first
    "torch.distributed.tensor",
    "pagedkv.attention.sharded.fused",
    "tests.attention.sharded.ranks",
]


def run(folder, num_ranks, function, *args, **options):
    """What `function(rank, *args, **options)` returned on each rank; None if it was killed."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    ranks = [
        context.Process(
            target=_main, args=(folder, dict(os.environ), rank, num_ranks, function, args, options)
        )
        for rank in range(num_ranks)
    ]
    try:
        for process in ranks:
            process.start()
        deadline = time.monotonic() + PATIENCE
        for process in ranks:
            process.join(max(0, deadline - time.monotonic()))
        assert not any(process.is_alive() for process in ranks), "a rank hangs"
        assert all(process.exitcode in (0, -9) for process in ranks), "a rank failed; see stderr"
    finally:
        for process in filter(multiprocessing.Process.is_alive, ranks):
            process.kill()
    paths = [folder / f"result-{rank}" for rank in range(num_ranks)]
    return [torch.load(path) if path.exists() else None for path in paths]


def _main(folder, environment, rank, num_ranks, function, args, options):
    os.environ.update(environment)
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"))
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=num_ranks, timeout=GROUP_TIMEOUT
    )
    if os.environ.get("TRITON_INTERPRET"):
        _share_through_files(folder)
    torch.save(function(rank, *args, **options), folder / f"result-{rank}")
    os._exit(0)  # an orderly end would wait for any collective that was abandoned


def _share_through_files(folder):
    """Mapped files stand in for peer memory, so that the interpreter runs the real protocol."""
    numbers = itertools.count()

    def share_zeros(group, size, device):
        number = next(numbers)
        paths = [str(folder / f"inbox-{number}-{rank}") for rank in range(group.size())]
        torch.from_file(paths[group.rank()], shared=True, size=size)
        dist.barrier(group)
        return [torch.from_file(path, shared=True, size=size) for path in paths]

    peers.fused_device = lambda: torch.device("cpu")
    peers.share_zeros = share_zeros
