"""Ranks as threads of one process, which start at once. Their collectives are gloo's."""

from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

import torch
import torch.distributed as dist

from pagedkv.engine.ranks.collectives import Collectives
from pagedkv.engine.ranks.place import Place
from pagedkv.errors import RankLostError
from tests.engine.ranks.processes import PATIENCE


def on_each_rank(size, function):
    store, groups = dist.HashStore(), []

    def run(rank):
        place = Place(rank, size, rank, size)
        groups.append(ranks := Collectives(store, place, torch.device("cpu"), uses_nccl=False))
        with torch.no_grad():
            return function(ranks)

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(run, rank) for rank in range(size)]
        wait(futures, PATIENCE, FIRST_EXCEPTION)
        for group in groups:
            group.close()
    errors = [each.exception() for each in futures if each.exception()]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, RankLostError))
    return [each.result() for each in futures]
