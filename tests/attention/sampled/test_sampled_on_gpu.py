"""What only a real card shows: graphs, compilation, and sizes too large to interpret."""

import random

import pytest
import torch

from pagedkv.attention import paged_decode, sampled_decode
from pagedkv.attention.sampled import SampledAttention, exact_lengths, sample_long_rows
from tests.attention.reference import FP8, assert_close, make_batch, make_plan
from tests.attention.sampled.draws import assert_draws_like_torch, relative_error, sample, seeds_for

pytestmark = pytest.mark.gpu

LLAMA = {"heads": (32, 8), "dims": (128, 128), "dtype": torch.bfloat16}


@pytest.mark.parametrize("kv_dtype", [None, FP8], ids=["bf16", "fp8"])
def test_a_ragged_sweep(device, method, kv_dtype):
    draw = random.Random(0)
    for batch_size, longest in [(1, 3000), (3, 1500), (300, 40)]:
        seq_lens = [draw.randint(0, longest) for _ in range(batch_size)]
        batch = make_batch(device, seq_lens, kv_dtype=kv_dtype, **LLAMA)
        assert_draws_like_torch(sample(batch, method, "triton", return_lse=True), batch, method)


def test_a_row_of_more_tiles_than_one_pass_of_the_search_holds(device, method):
    batch = make_batch(device, [16], **LLAMA)
    k_cache, v_cache = torch.randn(2, 512, 16, 8, 128, device=device, dtype=torch.bfloat16)
    batch.block_tables = torch.randint(512, (1, 9000), device=device, dtype=torch.int32)
    batch.k_cache, batch.v_cache, batch.q = k_cache, v_cache, batch.q * 4
    batch.seq_lens.fill_(9000 * 16)
    batch.rows = [tuple(cache[batch.block_tables[0]].flatten(0, 1) for cache in batch.decode[1:3])]
    assert_draws_like_torch(sample(batch, method, "triton", return_lse=True), batch, method)


def test_one_graph_serves_any_mix_of_exact_and_sampled_rows(device, method):
    batch = make_batch(device, [900] * 6, **LLAMA)
    plan, rows, seeds = make_plan(batch), batch.rows, seeds_for(batch)
    settings = SampledAttention(method, 64, min_length=500)

    def step():
        lengths = exact_lengths(settings, batch.seq_lens, None)
        plan.update(batch.block_tables, lengths)
        mixed = paged_decode(*batch.decode[:4], lengths, plan=plan)
        sample_long_rows(settings, mixed, *batch.decode, seeds=seeds, layer=0)
        return mixed, sample(batch, method, "triton", seeds=seeds, return_lse=True)

    batch.seq_lens.zero_()
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        mixed, sampled = step()
    for seq_lens in ([900, 0, 1, 499, 500, 0], [0] * 6, [900] * 6):
        batch.seq_lens.copy_(torch.tensor(seq_lens))
        batch.rows = [(k[:n], v[:n]) for (k, v), n in zip(rows, seq_lens, strict=True)]
        graph.replay()
        assert_draws_like_torch(sampled, batch, method)
        exact, lse = batch.expected()
        is_long = (batch.seq_lens >= 500)[:, None, None]
        assert_close((mixed, sampled[1]), (exact.where(~is_long, sampled[0]), lse))


def test_new_sizes_neither_compile_nor_sync(device, method, monkeypatch):
    import triton

    batches = [make_batch(device, [n] * size, **LLAMA) for size, n in [(3, 50), (1, 16), (16, 224)]]
    seeds = [seeds_for(batch) for batch in batches]
    sample(batches[0], method, "triton", return_lse=True)
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **_: pytest.fail("compiled"))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for batch, own, n in zip(batches, seeds, (7, 1, 32), strict=True):
            sample(batch, method, "triton", n, seeds=own, layer=n, window=n, return_lse=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_blocks_past_two_to_the_31_elements(device, method):
    batch = make_batch(device, [300], **LLAMA)
    far = torch.empty(
        2**17 + len(batch.k_cache) * 2, 16, 8, 128, device=device, dtype=batch.q.dtype
    )
    k_cache, v_cache = far[::2], far[1::2]
    k_cache[2**16 :], v_cache[2**16 :] = batch.k_cache, batch.v_cache
    options = {"num_samples": 64, "seeds": seeds_for(batch), "method": method, "return_lse": True}
    tables = batch.block_tables + 2**16
    out, _ = sampled_decode(batch.q, k_cache, v_cache, tables, batch.seq_lens, **options)
    assert relative_error(out, sampled_decode(*batch.decode, **options)[0]) == 0
