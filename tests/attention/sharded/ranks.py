"""What each rank does in the tests of several processes."""

import os
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from pagedkv.attention import ShardedDecoder, dispatch, paged_decode, write_kv
from pagedkv.cache import BlockTableManager, RoundRobinTables
from pagedkv.errors import InvalidArgumentError, RankLostError
from tests.attention.reference import assert_close, attention, make_batch, make_plan

HEADS, KV_HEADS, DIM, BLOCK_SIZE = 6, 2, 48, 4
PROMPTS = (37, 0, 3)  # uneven shards; empty shards; and at first a row with no key anywhere
SIZES = {"max_batch_size": len(PROMPTS), "num_heads": HEADS, "v_head_dim": DIM}


def append_loop(rank, device, *, fused, num_steps, dtype=torch.float16, group=None):
    """Grow sequences a token a step, comparing with unsharded decode. Returns every result."""
    generator = torch.Generator().manual_seed(0)  # the same on each rank

    def random(*shape):
        return torch.randn(shape, generator=generator).to(device, dtype)

    def integers(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    capacity = max(PROMPTS) + num_steps
    whole = random(2, len(PROMPTS), capacity, KV_HEADS, DIM)
    caches = whole.new_full((2, capacity, BLOCK_SIZE, KV_HEADS, DIM), torch.nan)
    tables = RoundRobinTables(
        BlockTableManager(capacity, BLOCK_SIZE) for _ in range(dist.get_world_size(group))
    )
    ours = tables.shards[rank]
    decoder = ShardedDecoder(group, **SIZES, fused=fused)

    def append(row, num_tokens):
        new = whole[:, row, tables.length(row) :][:, :num_tokens]
        write_kv(*new, *caches, integers(tables.extend(row, num_tokens)[rank]))

    for row, length in enumerate(PROMPTS):
        tables.add(row)
        append(row, length)
    results = []
    for step in range(num_steps):
        rows = range(len(PROMPTS) - step % len(PROMPTS))  # the batch size changes too
        q = random(len(rows), HEADS, DIM)
        blocks = integers([(ours.block_table(row) + [-1] * capacity)[:capacity] for row in rows])
        lengths = integers([ours.length(row) for row in rows])
        result = decoder(q, *caches, blocks, lengths, return_lse=True)
        lengths = integers([tables.length(row) for row in rows])
        out, lse = paged_decode(q, *whole, None, lengths, return_lse=True)
        assert_close(result, (out.double(), lse.double()))
        results.append([each.cpu() for each in result])
        for row in rows:
            append(row, 1)
    decoder.check()
    dist.barrier(group)
    return results


def two_groups(rank):
    """Even and odd ranks decode apart, for different numbers of steps."""
    groups = [dist.new_group([first, first + 2]) for first in range(2)]
    with pytest.raises(InvalidArgumentError, match="with this rank"):
        ShardedDecoder(groups[1 - rank % 2], **SIZES)
    return append_loop(
        rank // 2, "cpu", fused=False, num_steps=2 + rank % 2, group=groups[rank % 2]
    )


def cancelling_shards(rank, device, *, fused):
    """The ranks' parts are near 1,000 and -1,000, where bf16 would round away their sum."""
    q, k = torch.zeros(1, HEADS, DIM), torch.zeros(4, KV_HEADS, DIM)
    v = torch.tensor([1000.0, 1004.0, -1000.0, -1000.0])[:, None, None].expand_as(k)
    q, k, v = (each.to(device, torch.bfloat16) for each in (q, k, v))
    caches = (each.chunk(2)[rank][None] for each in (k, v))
    decoder = ShardedDecoder(**SIZES, fused=fused)
    result = decoder(q, *caches, None, torch.tensor([2], device=device), return_lse=True)
    assert_close(result, attention(q, k, v))
    dist.barrier()


def lose_rank_1(rank, device, *, fused, killed):
    """Rank 1 dies, or lives on but makes no more calls. Returns what the others were told."""
    batch = make_batch(device, [5], heads=(HEADS, KV_HEADS), dims=(DIM, DIM))
    patient = ShardedDecoder(**SIZES, fused=fused)  # waits out the compilation
    decoder = ShardedDecoder(**SIZES, fused=fused, timeout=1)
    survivors = dist.new_group([r for r in range(dist.get_world_size()) if r != 1 or not killed])
    patient(*batch.decode)
    patient.check()
    dist.barrier()
    message = None
    if rank != 1:
        try:
            assert decoder(*batch.decode).isnan().all()
            decoder.check()
        except RankLostError as error:
            message = str(error)
        for again in (decoder.check, lambda: decoder(*batch.decode)):
            with pytest.raises(RankLostError):
                again()
    elif killed:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier(survivors)
    return message


def fail_on_rank_1(rank, device, *, fused):
    """All ranks refuse a call, and go on. Then rank 1 alone fails one, and tries to go on."""
    batch = make_batch(device, [5], heads=(HEADS, KV_HEADS), dims=(DIM, DIM))
    patient = ShardedDecoder(**SIZES, fused=fused)
    hasty = [ShardedDecoder(dist.new_group(), **SIZES, fused=fused, timeout=0.2) for _ in range(3)]
    with pytest.raises(InvalidArgumentError, match="window"):
        patient(*batch.decode, window=4)
    torch.testing.assert_close(patient(*batch.decode), batch.expected()[0].float())  # equal shards
    patient.check()

    def run_out_of_memory(decoder):
        with mock.patch.object(dispatch, "attend", side_effect=torch.OutOfMemoryError):
            decoder(*batch.decode)

    faults = [
        lambda decoder: decoder(*batch.decode[:4], batch.seq_lens + 1000, validate=True),
        lambda decoder: decoder(*batch.decode, plan=make_plan(batch)),  # never updated
        run_out_of_memory,
    ]
    for decoder, fault in zip(hasty, faults, strict=True):
        if rank == 1:
            with pytest.raises((InvalidArgumentError, torch.OutOfMemoryError)):
                fault(decoder)
        with pytest.raises(RankLostError, match="dropped out" if rank == 1 else "part"):  # noqa: PT012
            decoder(*batch.decode)
            decoder.check()
    dist.barrier()


def disagree(rank):
    with pytest.raises(InvalidArgumentError, match=r"rank 1 has .*'max_batch_size': 2"):
        ShardedDecoder(**SIZES | {"max_batch_size": 1 + rank}, fused=True)
    dist.barrier()
