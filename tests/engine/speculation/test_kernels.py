"""The kernels and their reference, against plain Python."""

import random

import pytest
import torch

from pagedkv import DraftBatch
from pagedkv.engine.inputs import ModelInputs
from pagedkv.engine.speculation import kernels, reference
from pagedkv.engine.speculation.reference import Runs
from tests import offline

BOTH = pytest.mark.parametrize("ops", [reference, kernels], ids=["torch", "triton"])


def ints(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def after_longest_match(tokens, count, shortest, longest):
    for size in range(min(longest, len(tokens) - 1), shortest - 1, -1):
        for end in range(len(tokens) - 1, size - 1, -1):
            if tokens[end - size : end] == tokens[-size:]:
                return (tokens[end:] * count)[:count]
    return [-1] * count


@BOTH
@pytest.mark.parametrize(("shortest", "longest", "count"), [(1, 4, 7), (3, 6, 2)])
def test_drafts_follow_the_longest_and_latest_match(
    device, monkeypatch, ops, shortest, longest, count
):
    monkeypatch.setattr(kernels, "SEARCH_TILE", 32)
    rng = random.Random(0)
    table = [rng.choices(range(size), k=70) for size in (1, 2, 3, 40)]
    rows, lengths = zip((0, 0), (0, 1), (0, 5), (1, 70), (2, 33), (3, 9), (3, 64), strict=True)
    batch = DraftBatch(ints(table, device), ints(rows, device), ints(lengths, device), count)
    expected = [
        after_longest_match(table[row][:length], count, shortest, longest)
        for row, length in zip(rows, lengths, strict=True)
    ]
    assert ops.look_up(batch, shortest, longest).tolist() == expected


def step_of_four(device):
    """Entries with two drafts, one and none, and then padding."""
    fields = dict.fromkeys(ModelInputs._fields) | {
        "token_ids": ints([1, 9, 9, 2, 9, 3, 0, 0], device).long(),
        "query_starts": ints([0, 3, 5, 6, 6], device),
        "sample_rows": ints([2, 0, 1, -1], device),
    }
    rows, lengths = ints([2, 0, 1, 0], device), ints([1, 2, 3, 0], device)
    batch = DraftBatch(ints([[0] * 4] * 3, device), rows, lengths, 2)
    return ModelInputs(**fields), batch, Runs.empty(4, 3, device)


@BOTH
def test_a_run_goes_on_while_its_drafts_are_right(device, ops):
    step, batch, runs = step_of_four(device)
    drafts = torch.tensor([[4, 2**32 + 5], [6, 7], [8, 8], [8, 8]], device=device)
    ops.place(step, drafts, 10, runs)
    assert step.token_ids.tolist() == [1, 4, 0, 2, 6, 3, 0, 0]
    assert runs.lines.tolist() == [[0, 1, 2], [3, 4, 0], [5, 0, 0], [0, 0, 0]]
    for offset, tokens in enumerate([[4, 6, 8, 0], [5, 7, 0, 0], [0, 0, 0, 0]]):
        ops.accept(runs, offset, ints(tokens, device).long(), batch)
    assert (runs.counts.tolist(), runs.rows.tolist()) == ([2, 2, 1, 1], [-1] * 4)
    assert runs.tokens.tolist() == [[4, 5, 0], [6, 7, 0], [8, 0, 0], [0, 0, 0]]
    assert batch.token_ids.tolist() == [[0, 0, 6, 7], [0, 0, 0, 8], [0, 4, 5, 0]]


def launch():
    step, batch, runs = step_of_four(torch.device("cpu"))
    kernels.place(step, kernels.look_up(batch, 1, 16), 10, runs)
    kernels.place(step, torch.zeros(4, 2, dtype=torch.int64), 10, runs)
    kernels.accept(runs, 0, torch.zeros(4, dtype=torch.int64), batch)


@pytest.mark.parametrize("target", [offline.SM_90, offline.OTHERS[0]])
def test_the_kernels_compile(target):
    compiled = offline.compiled_kernels(target, "tests.engine.speculation.test_kernels:launch")
    assert compiled == {"look_up_kernel", "place_kernel", "accept_kernel"}
