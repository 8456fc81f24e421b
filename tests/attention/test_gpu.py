"""What only a real card shows: graphs, compilation, and sizes too large to interpret."""

import random

import pytest
import torch

from pagedkv.attention import fmha, merge_states, paged_decode, paged_prefill, write_kv
from pagedkv.gpu import runtime
from tests.attention.reference import assert_close, attention, make_batch, make_plan

pytestmark = pytest.mark.gpu

LLAMA = {"heads": (32, 8), "dims": (128, 128), "dtype": torch.bfloat16}
MLA = {"heads": (16, 1), "dims": (576, 512), "dtype": torch.bfloat16, "mla": True}


@pytest.mark.parametrize("shape", [LLAMA, MLA], ids=["gqa", "mla"])
def test_a_ragged_sweep(device, shape):
    """Also the one to run under compute-sanitizer."""
    draw = random.Random(0)
    for batch_size, longest in [(1, 3000), (3, 1500), (40, 200), (300, 40)]:
        seq_lens = [draw.randint(0, longest) for _ in range(batch_size)]
        batch = make_batch(device, seq_lens, **shape)
        expected = batch.expected()
        for options in [{}, {"num_splits": 3}, {"batch_invariant": True}]:
            assert_close(paged_decode(*batch.decode, return_lse=True, **options), expected)
        query_lens = [min(length, draw.choice([0, 1, 4, 8, 9, 150])) for length in seq_lens[:40]]
        batch = make_batch(device, seq_lens[:40], query_lens, **shape)
        assert_close(paged_prefill(*batch.prefill, return_lse=True), batch.expected())


@pytest.mark.parametrize("dim", [128, 512])
def test_a_sweep_with_sinks_and_alibi(device, dim):
    """Run under compute-sanitizer too."""
    options = {
        "sinks": torch.linspace(-2, 8, 8, device=device),
        "alibi_slopes": 2 ** -torch.linspace(2, 12, 8, device=device),
    }
    seq_lens, shape = [2500, 0, 301, 17], LLAMA | {"heads": (8, 2), "dims": (dim, dim)}
    batch = make_batch(device, seq_lens, **shape)
    assert_close(paged_decode(*batch.decode, return_lse=True, **options), batch.expected(**options))
    batch = make_batch(device, seq_lens, [40, 1, 150, 4], **shape)
    for hint in (None, 4):
        result = paged_prefill(*batch.prefill, return_lse=True, max_query_len=hint, **options)
        assert_close(result, batch.expected(**options))


def test_mixed_batches_back_to_back_each_see_the_one_before(device):
    """Short and long rows run side by side, and the next call must wait for both."""
    batch = make_batch(device, [600] + [2000] * 20, [300] + [1] * 20, **LLAMA)
    q, *others = batch.prefill

    def chain(pause):
        out = q
        for _ in range(8):
            out = paged_prefill(out, *others, scale=4.0)
            pause()
        return out

    expected = chain(torch.cuda.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = chain(lambda: None)
    for _ in range(20):
        graph.replay()
        assert torch.equal(result, expected)


def test_one_graph_serves_any_lengths(device):
    batch = make_batch(device, [900] * 6, **LLAMA)
    plan, rows = make_plan(batch), batch.rows

    def step():
        plan.update(batch.block_tables, batch.seq_lens)
        return [
            paged_decode(*batch.decode, return_lse=True, plan=plan),
            paged_decode(*batch.decode, return_lse=True),
            paged_prefill(*batch.prefill, return_lse=True),
        ]

    batch.seq_lens.zero_()
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step()
    paged_decode(*make_batch(device, [9] * 500, **LLAMA).decode)  # takes a larger workspace
    for seq_lens in ([900, 0, 1, 17, 500, 0], [0] * 6, [900] * 6):
        batch.seq_lens.copy_(torch.tensor(seq_lens))
        batch.rows = [(k[:n], v[:n]) for (k, v), n in zip(rows, seq_lens, strict=True)]
        graph.replay()
        for result in results:
            assert_close(result, batch.expected())


def test_new_sizes_neither_compile_nor_sync(device, monkeypatch):
    import triton

    def run(batch_size, length):
        decode = make_batch(device, [length] * batch_size, **LLAMA)
        prefill = make_batch(device, [length] * batch_size, [length] * batch_size, **LLAMA)
        slots = torch.arange(length, device=device)
        torch.cuda.set_sync_debug_mode("error")
        try:
            paged_decode(*decode.decode)
            out, lse = paged_decode(*decode.decode, batch_invariant=True, return_lse=True)
            merge_states(out[None, :, :12].contiguous(), lse[None, :, :12].contiguous())
            paged_prefill(*prefill.prefill, max_query_len=37)
            write_kv(*decode.rows[0], decode.k_cache, decode.v_cache, slots)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    run(1, 37)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **job: compiled.append(job))
    for size in [(1, 1), (16, 16), (1, 224), (130, 9)]:
        run(*size)
    assert [job["repr"] for job in compiled] == []


def test_a_cache_of_more_than_2_to_the_31_elements(device):
    batch = make_batch(device, [300, 40], [150, 1], **LLAMA)
    small = batch.k_cache, batch.v_cache
    far = 2**31 // small[0][0].numel() + 5
    batch.k_cache, batch.v_cache = small[0].new_empty(2, far + len(small[0]), 16, 8, 128)
    slots = torch.arange(len(small[0]) * 16, device=device) + far * 16
    write_kv(*(cache.flatten(0, 1) for cache in small), batch.k_cache, batch.v_cache, slots)
    assert torch.equal(batch.v_cache[far:].nan_to_num(), small[1].nan_to_num())
    batch.block_tables += far
    expected = batch.expected()
    assert_close(paged_prefill(*batch.prefill, return_lse=True), expected)
    batch.q = batch.q[-2:]
    assert_close(paged_decode(*batch.decode, return_lse=True), [x[-2:] for x in expected])


def test_a_million_keys(device):
    k, v = torch.randn(2, 1, 2**20, 1, 64, dtype=torch.bfloat16, device=device)
    q = 4 * torch.randn(1, 4, 64, dtype=torch.bfloat16, device=device)
    result = paged_decode(q, k, v, None, torch.tensor([2**20], device=device), return_lse=True)
    assert_close(result, attention(q, k[0], v[0]))


def test_4096_sequences(device):
    batch = make_batch(device, [row * 7 % 90 for row in range(4096)], dtype=torch.bfloat16)
    assert_close(paged_decode(*batch.decode, return_lse=True), batch.expected())


def test_dense_float32_is_not_tf32(device):
    q, k, v = torch.randn(3, 4, 32, 1024, 64, device=device)
    exact = (q.double() @ k.double().mT / 8).softmax(-1) @ v.double()
    assert (fmha(q, k, v) - exact).abs().max() < 1e-4


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_gpu_that_is_not_the_current_one():
    batch = make_batch("cuda:1", [300, 40], **LLAMA)
    assert_close(paged_decode(*batch.decode, return_lse=True), batch.expected())


@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize("seq_lens", [[900, 0, 17, 500], [900]], ids=str)
def test_lengths_that_the_kernel_before_is_still_writing(device, planned, seq_lens):
    from tests.attention.late_write import late_write_kernel

    batch = make_batch(device, seq_lens, **LLAMA)
    plan, seq_lens = make_plan(batch) if planned else None, batch.seq_lens.clone()
    has_pdl = runtime.hardware(device).has_pdl

    def step():
        batch.seq_lens.fill_(2**31 - 1)
        late_write_kernel[(1,)](seq_lens, batch.seq_lens, 200, SIZE=len(seq_lens), PDL=has_pdl)
        if planned:
            plan.update(batch.block_tables, batch.seq_lens)
        return paged_decode(*batch.decode, return_lse=True, plan=plan)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = step()
    graph.replay()
    assert_close(result, batch.expected())
