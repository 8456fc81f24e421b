"""Real processes over gloo. The fused exchange runs on one shared GPU, or in the interpreter."""

import pytest
import torch

from tests.attention.sharded import ranks


@pytest.fixture(params=[False, True], ids=["portable", "fused"])
def fused(request, monkeypatch):
    if request.param:
        pytest.importorskip("triton")
        monkeypatch.setenv("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", "1")
        monkeypatch.setenv("TORCH_SYMM_MEM_DISABLE_MULTICAST", "1")
    return request.param


@pytest.mark.parametrize("num_ranks", [2, 4])
def test_an_append_loop_equals_unsharded_decode_on_every_rank(run_ranks, device, num_ranks, fused):
    num_steps = 100 if device.type == "cuda" else 6 if fused else 20
    first, *others = run_ranks(
        num_ranks, ranks.append_loop, device, fused=fused, num_steps=num_steps
    )
    assert len(first) == num_steps
    for results in others:
        torch.testing.assert_close(results, first, rtol=0, atol=0)


def test_any_process_group_serves(run_ranks):
    assert [len(results) for results in run_ranks(4, ranks.two_groups)] == [2, 3, 2, 3]


def test_parts_are_not_rounded_before_the_merge(run_ranks, device, fused):
    run_ranks(2, ranks.cancelling_shards, device, fused=fused)


@pytest.mark.parametrize(("num_ranks", "killed"), [(2, True), (4, True), (2, False)])
def test_a_lost_rank_makes_the_others_raise(run_ranks, device, num_ranks, killed, fused):
    messages = run_ranks(num_ranks, ranks.lose_rank_1, device, fused=fused, killed=killed)
    assert messages.pop(1) is None
    expected = "rank 1 did not deliver its part within 1 s" if fused else "could not be gathered"
    assert all(expected in message for message in messages), messages


def test_a_rank_whose_call_failed_never_pairs_its_next_with_that_one(run_ranks, device, fused):
    run_ranks(2, ranks.fail_on_rank_1, device, fused=fused)


def test_ranks_that_would_lay_out_memory_differently_are_refused(run_ranks):
    pytest.importorskip("triton")
    run_ranks(2, ranks.disagree)
