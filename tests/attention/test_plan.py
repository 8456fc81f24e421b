import pytest
import torch

from pagedkv.attention import DecodePlan, paged_decode
from pagedkv.errors import InvalidArgumentError
from tests.attention.reference import assert_close, make_batch, make_plan


@pytest.mark.parametrize("window", [None, 50])
def test_one_plan_serves_changing_batches(device, backend, half, window):
    plan = make_plan(make_batch(device, [1], dtype=half), window=window)
    for seq_lens in ([400, 3, 0], [5], [90, 200]):
        batch = make_batch(device, seq_lens, dtype=half)
        plan.update(batch.block_tables, batch.seq_lens)
        options = {"backend": backend, "return_lse": True, "window": window}
        result = paged_decode(*batch.decode, plan=plan, **options)
        assert_close(result, batch.expected(window=window))


@pytest.mark.parametrize("window", [None, 50])
@pytest.mark.parametrize("dims", [(32, 32), (128, 128)])
def test_a_plan_for_short_rows_merges_nothing_and_still_serves_long_ones(
    device, half, window, dims, monkeypatch
):
    split_kv = pytest.importorskip("pagedkv.attention.launch.split_kv")
    monkeypatch.delattr(split_kv, "_reduce")
    monkeypatch.setattr(split_kv, "_compile_both_kernels", None)
    shape = {"dtype": half, "heads": (4, 2), "dims": dims}
    sizes = {"max_batch_size": 3, "max_seq_len": 64}
    plan = make_plan(make_batch(device, [1], **shape), window=window, **sizes)
    for seq_lens in ([400, 3, 0], [5], [64, 17], [33, 60], [1, 2]):
        batch = make_batch(device, seq_lens, **shape)
        plan.update(batch.block_tables, batch.seq_lens)
        assert plan._scheduled_lengths() == dict(enumerate(seq_lens))
        options = {"backend": "triton", "return_lse": True, "window": window}
        result = paged_decode(*batch.decode, plan=plan, **options)
        assert_close(result, batch.expected(window=window))


@pytest.mark.parametrize("has_schedules", [True, False])
def test_validation_finds_a_stale_plan(device, has_schedules):
    batch = make_batch(device, [400, 3, 0, 9])
    plan = make_plan(batch)
    if not has_schedules:
        plan._planner = None  # as on a machine without Triton
    plan.update(batch.block_tables, batch.seq_lens)
    options = {"plan": plan, "validate": True, "backend": "torch", "return_lse": True}
    assert_close(paged_decode(*batch.decode, **options), batch.expected())
    batch.seq_lens[3] += 1
    with pytest.raises(InvalidArgumentError, match=r"seq_lens\[3\] is 10, but was 9"):
        paged_decode(*batch.decode, **options)


def test_the_workspace_does_not_grow_with_length(device):
    pytest.importorskip("triton")
    batch = make_batch(device, [1])
    short, long = (
        make_plan(batch, max_seq_len=length)._planner.schedules for length in (2**10, 2**30)
    )
    short, long = ([x.shape for x in each[-1].workspace.buffers] for each in (short, long))
    assert short == long


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [{}, {"heads": (16, 1), "dims": (576, 512), "mla": True}], ids=["gqa", "mla"]
)
def test_repeated_calls_use_their_own_tensors(device, half, shape):
    batches = [make_batch(device, [400, 3], dtype=half, seed=seed, **shape) for seed in range(3)]
    plan = make_plan(batches[0])
    plan.update(batches[0].block_tables, batches[0].seq_lens)
    results = [paged_decode(*batch.decode, plan=plan, return_lse=True) for batch in batches]
    for batch, result in zip(batches, results, strict=True):
        assert_close(result, batch.expected())
        batch.block_tables = batch.block_tables.T.contiguous().T  # is copied, so never prepared
        result = paged_decode(*batch.decode, plan=plan, return_lse=True, scale=0.1)
        assert_close(result, batch.expected(scale=0.1))
    with pytest.raises(InvalidArgumentError, match="scale"):
        paged_decode(*batch.decode, plan=plan, scale=[1.0])


@pytest.mark.parametrize(
    "wrong",
    [{"num_heads": 8}, {"head_dim": 64}, {"block_size": 8}, {"window": 3}, {"dtype": torch.half}],
    ids=str,
)
def test_a_plan_for_another_call_is_refused(device, wrong):
    batch = make_batch(device, [5])
    plan = make_plan(batch, **wrong)
    plan.update(batch.block_tables, batch.seq_lens)
    with pytest.raises(InvalidArgumentError, match=f"plan is for {next(iter(wrong))}"):
        paged_decode(*batch.decode, plan=plan)


def test_a_plan_must_be_updated_for_the_batch(device):
    batch = make_batch(device, [5, 6])
    plan = make_plan(batch, max_batch_size=1)
    with pytest.raises(InvalidArgumentError, match="update"):
        paged_decode(*batch.decode, plan=plan)
    with pytest.raises(InvalidArgumentError, match="max_batch_size"):
        plan.update(batch.block_tables, batch.seq_lens)
    plan.update(batch.block_tables[:1], batch.seq_lens[:1])
    with pytest.raises(InvalidArgumentError, match="batch size 1"):
        paged_decode(*batch.decode, plan=plan)


@pytest.mark.parametrize(
    "wrong",
    [{"max_batch_size": 0}, {"num_kv_heads": 3}, {"dtype": "bf16"}, {"device": "abacus"}],
    ids=str,
)
def test_bad_sizes_are_refused(wrong):
    sizes = {"max_batch_size": 1, "max_seq_len": 1, "num_heads": 4, "num_kv_heads": 2}
    sizes |= {"head_dim": 8, "block_size": 1, "dtype": torch.half, "device": "cpu"}
    with pytest.raises(InvalidArgumentError, match=next(iter(wrong))):
        DecodePlan(**sizes | wrong)
