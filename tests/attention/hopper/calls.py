"""Calls for the Hopper kernel, with traps wherever it must not look."""

import itertools
import math

import torch

from pagedkv.attention.call import Call

UNTOUCHED = 7.0
# (queries, keys): whole and partial tiles and pages, no queries, no keys, more queries than keys
RAGGED = [(300, 300), (1, 77), (0, 5), (128, 1024), (33, 517), (40, 0), (70, 20), (3, 128)]
# Too few tiles of queries to fill a card, so that the longer rows are cut into parts.
LONG_CONTEXTS = [[(5, 90), (70, 9001), (1, 7000), (33, 2100)], [(9, 50000)], [(2100, 2100)]]


def paged_call(rows, *, heads=(8, 2), dims=(128, 128), block_size=16, device="cuda", **options):
    """A call whose unused slots hold NaN, and whose unused table entries point anywhere."""
    dtype, index = options.pop("dtype", torch.bfloat16), options.pop("index", torch.int32)
    torch.manual_seed(0)
    counts = [math.ceil(keys / block_size) for _, keys in rows]
    num_blocks = sum(counts) + 1
    tables = torch.randint(-(2**31), 2**31 - 1, (len(rows), max(counts) + 1))
    tables[:, -1] = 0
    used = torch.zeros(num_blocks * block_size, dtype=torch.bool)
    for row, blocks in enumerate((1 + torch.randperm(num_blocks - 1)).split(counts)):
        tables[row, : len(blocks)] = blocks
        slots = blocks[:, None] * block_size + torch.arange(block_size)
        used[slots.flatten()[: rows[row][1]]] = True
    caches = [torch.randn(len(used), heads[1], dim, dtype=dtype, device=device) for dim in dims]
    for cache in caches:
        cache[~used.to(device)] = math.nan
    starts = [0, *itertools.accumulate(queries for queries, _ in rows)]
    q = torch.randn(starts[-1] + 5, heads[0], dims[0], dtype=dtype, device=device)
    q[starts[-1] :] = math.nan
    return make_call(
        q,
        *(cache.unflatten(0, (num_blocks, block_size)) for cache in caches),
        tables.to(device, index),
        torch.tensor([keys for _, keys in rows], dtype=index, device=device),
        torch.tensor(starts, dtype=index, device=device),
        **options,
    )


def dense_call(batch, queries, keys, *, heads=(4, 4), dim=64, device="cuda", **options):
    torch.manual_seed(0)
    q, k, v = (
        torch.randn(batch, count, length, dim, dtype=torch.float16, device=device).transpose(1, 2)
        for count, length in [(heads[0], queries), (heads[1], keys), (heads[1], keys)]
    )
    return make_call(q, k, v, None, None, None, **options)


def make_call(q, k, v, *integers, **options):
    out = q.new_full((*q.shape[:-1], v.shape[-1]), UNTOUCHED)
    lse = q.new_full(q.shape[:-1], UNTOUCHED, dtype=torch.float32)
    return Call(q, k, v, *integers, out, lse, q.shape[-1] ** -0.5, **options)
