"""CUDA graphs, and agreement with the FlashAttention-3 in vLLM's wheel."""

import pytest
import torch
import torch.nn.functional as F

from pagedkv.attention.flash_attn import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
)
from tests.attention.flash_attn.definition import angles, assert_same, random, rotate
from tests.attention.reference import make_batch

pytestmark = pytest.mark.gpu

SEQ_LENS = [2500, 300, 64, 17]
SHAPE = {"heads": (32, 8), "dims": (128, 128), "dtype": torch.bfloat16}


@pytest.fixture
def fa3():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    return pytest.importorskip("vllm.vllm_flash_attn")


def starts_of(lengths):
    return F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))


def packed_keys(batch):
    return [torch.cat(parts) for parts in zip(*batch.rows, strict=True)]


@pytest.mark.parametrize(("length", "interleaved"), [(1, False), (5, True)])
def test_appending_with_rotary_agrees_with_fa3(fa3, device, length, interleaved):
    batch = make_batch(device, SEQ_LENS, [length] * 4, **SHAPE)
    ours = [cache.nan_to_num() for cache in (batch.k_cache, batch.v_cache)]
    theirs = [cache.clone() for cache in ours]
    (k, v), (cos, sin) = random(batch.q, 2, 4, length, 8, 128), angles(batch.q, 4096, 32)
    old_lens, starts, tables = batch.seq_lens - length, batch.query_starts, batch.block_tables
    out, lse = flash_attn_with_kvcache(
        batch.q.unflatten(0, (4, length)), *ours, k, v, cos, sin, old_lens, block_table=tables,
        causal=True, rotary_interleaved=interleaved, return_softmax_lse=True,
    )  # fmt: skip
    # vLLM builds FlashAttention-3 without appending, so it is given what the definition makes.
    rows = torch.arange(4, device=device).repeat_interleave(length)
    positions = old_lens[rows] + torch.arange(length, device=device).repeat(4)
    q, k = (rotate(x, positions, cos, sin, interleaved) for x in (batch.q, k.flatten(0, 1)))
    places = tables[rows, positions // 16], positions % 16
    theirs[0][places], theirs[1][places] = k, v.flatten(0, 1)
    expected = fa3.flash_attn_varlen_func(
        q, *theirs, length, starts, max(SEQ_LENS), seqused_k=batch.seq_lens, causal=True,
        block_table=tables.clamp(0, len(ours[0]) - 1), return_softmax_lse=True, fa_version=3,
    )  # fmt: skip
    assert_same((out.flatten(0, 1), lse.transpose(0, 1).flatten(1).contiguous()), expected)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("options", [{"causal": True}, {"window_size": (90, 9), "softcap": 5.0}])
def test_varlen_agrees_with_fa3(fa3, device, options):
    batch = make_batch(device, SEQ_LENS, [700, 300, 1, 5], **SHAPE)
    lengths = {
        "cu_seqlens_q": batch.query_starts,
        "cu_seqlens_k": starts_of(batch.seq_lens),
        "max_seqlen_q": 700,
        "max_seqlen_k": 2500,
    }
    options = options | lengths
    expected = fa3.flash_attn_varlen_func(
        batch.q, *packed_keys(batch), return_softmax_lse=True, fa_version=3, **options
    )
    options["return_attn_probs"] = True
    assert_same(flash_attn_varlen_func(batch.q, *packed_keys(batch), **options), expected)
    if "causal" in options:
        caches, options["block_table"] = (batch.k_cache, batch.v_cache), batch.block_tables
        assert_same(flash_attn_varlen_func(batch.q, *caches, **options), expected)


def test_dense_agrees_with_fa3(fa3, device):
    batch = make_batch(device, [500], [300], **SHAPE)
    q, (k, v) = batch.q, batch.rows[0]
    expected = fa3.flash_attn_varlen_func(
        q, k, v, 300, batch.query_starts, 500, starts_of(batch.seq_lens),
        return_softmax_lse=True, fa_version=3,
    )  # fmt: skip
    out, lse, _ = flash_attn_func(q[None], k[None], v[None], return_attn_probs=True)
    assert_same((out[0], lse[0]), expected)


def test_a_graph_captured_with_no_keys_serves_any_lengths(device):
    batch = make_batch(device, SEQ_LENS, **SHAPE)
    (k, v), (cos, sin) = random(batch.q, 2, 4, 1, 8, 128), angles(batch.q, 4096, 32)
    lengths, tables = torch.zeros_like(batch.seq_lens), torch.full_like(batch.block_tables, -1)
    query_starts, key_starts = torch.zeros(2, 5, dtype=torch.int32, device=device)
    keys = packed_keys(batch)

    def step():
        appended = flash_attn_with_kvcache(
            batch.q[:, None], batch.k_cache, batch.v_cache, k, v, cos, sin, lengths,
            block_table=tables, rotary_interleaved=False, return_softmax_lse=True,
        )  # fmt: skip
        packed = flash_attn_varlen_func(
            batch.q, *keys, query_starts, key_starts, 0, 0, causal=True, return_attn_probs=True
        )
        return [*appended, *packed[:2]]

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.device(device), torch.cuda.graph(graph):
        results = step()
    graph.replay()
    assert not any(out.any() for out in results[::2])

    lengths.copy_(batch.seq_lens - 1)
    tables.copy_(batch.block_tables)
    query_starts.copy_(batch.query_starts)
    key_starts.copy_(starts_of(batch.seq_lens))
    graph.replay()
    assert all(result.isfinite().all() for result in results)
    torch.testing.assert_close(results, step(), atol=0, rtol=0)
