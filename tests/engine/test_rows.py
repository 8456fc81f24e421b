"""The inputs gathered on the device equal those that a `Step` spells out."""

import collections
import random

import pytest
import torch

from pagedkv.cache import BlockTableManager
from pagedkv.engine.inputs import Shape
from pagedkv.engine.limits import Limits
from pagedkv.engine.rows import DeviceRows
from pagedkv.scheduler import PENDING_TOKEN, Scheduler
from tests import offline


@pytest.mark.parametrize("use_triton", [False, True])
@pytest.mark.parametrize(("block_size", "longest", "budget"), [(3, 20, 9), (1, 1100, 600)])
def test_gathered_inputs_equal_the_steps(device, use_triton, block_size, longest, budget):
    rng = random.Random(0)
    limits = Limits(block_size, longest + 8, max_num_seqs=3, max_num_batched_tokens=budget)
    rows = DeviceRows(limits, device, use_triton=use_triton)
    scheduler = Scheduler(
        BlockTableManager(limits.max_blocks_per_seq + 2, block_size=block_size),
        max_num_seqs=3,
        max_num_batched_tokens=budget,
        max_model_len=limits.max_model_len,
    )
    for index, length in enumerate([5, longest, 1, 7]):
        scheduler.add(index, rng.choices(range(99), k=length), max_tokens=5, n=1 + index % 2)
    in_flight, last_sampled = collections.deque(), {}
    while scheduler.has_unfinished_requests():
        while len(in_flight) < 2 and (step := scheduler.schedule()):
            rows.upload(step)
            batch = rows.gather(Shape(budget, 3, is_decode=False))
            check(batch, step, last_sampled)
            sampled = rng.choices(range(99), k=3)
            rows.append(batch.sample_cells, torch.tensor(sampled, device=device))
            last_sampled.update(zip(step.rows, sampled, strict=False))
            in_flight.append((step, sampled[: step.num_samples]))
        scheduler.commit(*in_flight.popleft())


def check(batch, step, last_sampled):
    def padded(values, field, filler):
        return [*values, *[filler] * (len(field) - len(values))]

    token_ids = list(step.token_ids)
    for row, start in zip(step.rows, step.query_starts, strict=False):
        if token_ids[start] == PENDING_TOKEN:
            token_ids[start] = last_sampled[row]
    for field, values, filler in [
        (batch.token_ids, token_ids, 0),
        (batch.positions, step.positions, 0),
        (batch.slots, step.slots, -1),
        (batch.seq_lens, step.seq_lens, 0),
        (batch.query_starts, step.query_starts, step.num_tokens),
        (batch.sample_rows, step.rows[: step.num_samples], -1),
        (batch.sample_indices, step.sample_indices, 0),
    ]:
        assert field.tolist() == padded(values, field, filler)
    for table, expected in zip(batch.block_tables.tolist(), step.block_tables, strict=False):
        assert tuple(table[: len(expected)]) == expected


@pytest.mark.parametrize("use_triton", [False, True])
@pytest.mark.parametrize("num_lookahead", [0, 2])
def test_decodes_move_from_their_bounds_to_the_true_lengths(device, use_triton, num_lookahead):
    rows = DeviceRows(Limits(4, 32, 4, 16), device, use_triton=use_triton)
    limits = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "max_model_len": 32}
    scheduler = Scheduler(BlockTableManager(16, 4), **limits, num_lookahead=2)
    scheduler.add("a", [1, 2, 3], max_tokens=9)
    scheduler.add("b", [1], max_tokens=9)
    scheduler.schedule(), scheduler.schedule()
    if not num_lookahead:
        scheduler.add("c", [1, 2], max_tokens=9)
    step = scheduler.schedule()
    assert (step.has_bounds, step.rows[:2], step.start_positions[:2]) == (True, (0, 1), (6, 4))
    rows.upload(step)
    rows.settle(torch.tensor([[5, 0], [4, 0], [9, 0], [9, 0]], device=device).int()[:, 0])
    batch = rows.inputs(Shape(16, 4, is_decode=False))
    assert batch.seq_lens.tolist() == ([7, 6, 0, 0] if num_lookahead else [5, 4, 2, 0])
    assert batch.decode_lens.tolist() == [5, 4, 0, 0]
    assert batch.sample_cells[:2].tolist() == [5, 32 + 4]


def launch():
    rows = DeviceRows(Limits(128, 4096, 4, 64), torch.device("cpu"), use_triton=True)
    batch = rows.gather(Shape(64, 4, is_decode=False))
    rows.append(batch.sample_cells, torch.zeros(4, dtype=torch.int64))
    rows.settle(torch.zeros(4, 14, dtype=torch.int32)[:, 2])


@pytest.mark.parametrize("target", offline.PORTABLE)
def test_the_kernels_compile(target):
    compiled = offline.compiled_kernels(target, "tests.engine.test_rows:launch")
    assert compiled == {"_gather_inputs", "_append_tokens", "_settle_lengths"}
