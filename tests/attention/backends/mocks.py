"""Stand-ins for other libraries, with their real signatures, conventions and demands.

The signatures are those of flash-attn 2.8.3 (FlashAttention-2, and FlashAttention-3 from its
`hopper` folder), vLLM 0.22.0 and FlashInfer 0.6.18.
"""

import itertools
import math

import torch

from tests.attention.flash_attn import definition


def check_types(floats, integers):
    assert all(x.dtype in (torch.float16, torch.bfloat16) and x.stride(-1) == 1 for x in floats)
    assert all(x is None or (x.dtype == torch.int32 and x.stride(-1) == 1) for x in integers)


def gather(k, v, tables, lengths):
    """Each row's (k, v)."""
    rows = []
    for row, length in enumerate(lengths.tolist()):
        blocks = [row] if tables is None else tables[row, : -(-length // k.shape[1])]
        rows.append([cache[blocks].flatten(0, 1)[:length] for cache in (k, v)])
    return rows


def even(q, k, v, lengths, tables, empty, **options):
    check_types((q, k, v), (lengths, tables))
    out, lse = definition.batched(q, gather(k, v, tables, lengths), **options)
    return out.to(q.dtype), lse.float().nan_to_num(posinf=empty)


def ragged(q, k, v, lengths, tables, starts, longest, empty, **options):
    """Tokens after the last row are not written, so they hold anything."""
    check_types((q, k, v), (lengths, tables, starts))
    assert longest >= starts.diff().max()
    out, lse = torch.full_like(q, math.nan), torch.full((q.shape[1], len(q)), math.nan)
    found = definition.ragged(q, starts, gather(k, v, tables, lengths), **options)
    out[: starts[-1]], lse[:, : starts[-1]] = found[0], found[1].nan_to_num(posinf=empty)
    return out, lse


def scoring(given):
    return {name: given[name] for name in ("softmax_scale", "causal", "window_size", "softcap")}


class FlashAttention2:
    __version__ = "2.8.3"

    def flash_attn_with_kvcache(
        self, q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None,
        cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, block_table=None,
        softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
        rotary_interleaved=True, alibi_slopes=None, num_splits=0, return_softmax_lse=False,
    ):  # fmt: skip
        assert block_table is None or k_cache.shape[1] % 256 == 0
        result = even(
            q, k_cache, v_cache, cache_seqlens, block_table, math.inf, **scoring(locals())
        )
        return result if return_softmax_lse else result[0]

    def flash_attn_varlen_func(
        self, q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0,
        softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None,
        deterministic=False, return_attn_probs=False, block_table=None,
    ):  # fmt: skip
        assert block_table is not None
        assert k.shape[1] % 256 == 0
        assert max_seqlen_k >= cu_seqlens_k.diff().max()
        assert max_seqlen_q > 1 or len(q) == len(block_table)
        rows = cu_seqlens_k.diff(), block_table, cu_seqlens_q, max_seqlen_q
        result = ragged(q, k, v, *rows, math.inf, **scoring(locals()))
        return (*result, q.new_empty(0)) if return_attn_probs else result[0]

    def flash_attn_func(
        self, q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1),
        softcap=0.0, alibi_slopes=None, deterministic=False, return_attn_probs=False,
    ):  # fmt: skip
        """Here for its signature alone."""


class FlashAttention3:
    __version__ = "3.0.0b1"
    flash_attn_varlen_func = None  # it takes no page table

    def flash_attn_with_kvcache(
        self, q, k_cache, v_cache, k=None, v=None, qv=None, rotary_cos=None, rotary_sin=None,
        cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, page_table=None,
        cu_seqlens_q=None, cu_seqlens_k_new=None, max_seqlen_q=None, rotary_seqlens=None,
        q_descale=None, k_descale=None, v_descale=None, softmax_scale=None, causal=False,
        window_size=(-1, -1), attention_chunk=0, softcap=0.0, rotary_interleaved=True,
        scheduler_metadata=None, num_splits=0, pack_gqa=None, sm_margin=0, return_softmax_lse=False,
    ):  # fmt: skip
        options, keys = scoring(locals()), (k_cache, v_cache, cache_seqlens, page_table)
        assert len(k_cache if page_table is None else page_table) == len(cache_seqlens)
        if cu_seqlens_q is None:
            result = even(q, *keys, -math.inf, **options)
        else:
            result = ragged(q, *keys, cu_seqlens_q, max_seqlen_q, -math.inf, **options)
        return (*result, None, None) if return_softmax_lse else result[0]


class VllmFlashAttention:
    __version__ = "0.22.0"
    FA3_AVAILABLE = True

    def flash_attn_varlen_func(
        self, q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, cu_seqlens_k=None, seqused_k=None,
        q_v=None, dropout_p=0.0, softmax_scale=None, causal=False, window_size=None, softcap=0.0,
        alibi_slopes=None, deterministic=False, return_attn_probs=False, block_table=None,
        return_softmax_lse=False, out=None, scheduler_metadata=None, q_descale=None, k_descale=None,
        v_descale=None, num_splits=0, fa_version=2, s_aux=None, cp_world_size=1, cp_rank=0,
        cp_tot_seqused_k=None,
    ):  # fmt: skip
        assert fa_version == 3
        assert cu_seqlens_k is None
        assert max_seqlen_k >= seqused_k.max()
        rows = seqused_k, block_table, cu_seqlens_q, max_seqlen_q
        result = ragged(q, k, v, *rows, -math.inf, **scoring(locals()))
        return result if return_softmax_lse else result[0]


class PagedPrefillWrapper:
    def __init__(
        self, float_workspace_buffer, kv_layout="NHD", use_cuda_graph=False, qo_indptr_buf=None,
        paged_kv_indptr_buf=None, paged_kv_indices_buf=None, paged_kv_last_page_len_buf=None,
        custom_mask_buf=None, mask_indptr_buf=None, backend="auto", jit_args=None, jit_kwargs=None,
    ):  # fmt: skip
        assert kv_layout == "NHD"

    def plan(
        self, qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, num_qo_heads,
        num_kv_heads, head_dim_qk, page_size, head_dim_vo=None, custom_mask=None,
        packed_custom_mask=None, causal=False, pos_encoding_mode="NONE",
        use_fp16_qk_reduction=False, sm_scale=None, window_left=-1, logits_soft_cap=None,
        rope_scale=None, rope_theta=None, q_data_type="float16", kv_data_type=None,
        o_data_type=None, non_blocking=True, prefix_len_ptr=None, token_pos_in_items_ptr=None,
        token_pos_in_items_len=0, max_item_len_ptr=None, seq_lens=None, seq_lens_q=None,
        block_tables=None, max_token_per_sequence=None, max_sequence_kv=None,
        fixed_split_size=None, disable_split_kv=False,
    ):  # fmt: skip
        check_types((), (qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len))
        self.starts = qo_indptr
        self.pages = [paged_kv_indices[a:b] for a, b in itertools.pairwise(paged_kv_indptr)]
        self.lengths = (paged_kv_indptr.diff() - 1) * page_size + paged_kv_last_page_len
        assert (self.lengths >= (qo_indptr.diff() if causal else 1)).all()
        self.sizes = (num_qo_heads, page_size, num_kv_heads, head_dim_qk, q_data_type)
        self.options = (sm_scale, causal, (window_left, -1), logits_soft_cap or 0.0)

    def run(
        self, q, paged_kv_cache, *args, q_scale=None, k_scale=None, v_scale=None, out=None,
        lse=None, return_lse=False, enable_pdl=None, window_left=None, sinks=None, kv_cache_sf=None,
        skip_softmax_threshold_scale_factor=None, use_fp16_softmax=None, uses_spcompress=None,
    ):  # fmt: skip
        assert (q.shape[1], *paged_kv_cache[0].shape[1:], q.dtype) == self.sizes
        assert len(q) == self.starts[-1]
        rows = [
            [cache[pages].flatten(0, 1)[:length] for cache in paged_kv_cache]
            for pages, length in zip(self.pages, self.lengths, strict=True)
        ]
        names = ("softmax_scale", "causal", "window_size", "softcap")
        options = dict(zip(names, self.options, strict=True))
        out, lse = definition.ragged(q, self.starts, rows, **options)
        return (out.to(q.dtype), lse.T.float() / math.log(2)) if return_lse else out.to(q.dtype)


class FlashInfer:
    __version__ = "0.6.18"
    BatchPrefillWithPagedKVCacheWrapper = PagedPrefillWrapper
