"""The launches that the flash-attn drop-in adds before attention."""

import torch
import triton
from torch import Tensor

from pagedkv.attention.call import Call, Pages, Rotary, values_in_keys
from pagedkv.attention.kernels.append import Angles, append_kernel, fill_pages_kernel
from pagedkv.attention.launch.arguments import table_stride, view
from pagedkv.gpu import runtime

APPEND_TILE = 1024  # elements that a program moves at a time
PAGE_TILE = 8192


def append(call: Call, k: Tensor, v: Tensor, rotary: Rotary | None) -> Call:
    q, k_cache, v_cache = call.q, call.k_cache, call.v_cache
    batch_size, num_new, num_kv_heads, head_dim = k.shape
    heads = max(1, APPEND_TILE // triton.next_power_of_2(max(head_dim, v.shape[3])))
    new_lens = q.new_empty(batch_size, dtype=torch.int32)
    rotated, queries, angles, num_queries, tiles = (
        q,
        None,
        None,
        0,
        triton.cdiv(num_kv_heads, heads),
    )
    if rotary is not None:
        rotated, num_queries = q.new_empty(q.shape), q.shape[1]
        queries, angles = (view(q), view(rotated)), Angles(rotary.cos, rotary.sin)
        tiles += triton.cdiv(q.shape[2], heads)
    runtime.launch(
        append_kernel, (batch_size * max(num_new, num_queries), tiles), q.device,
        queries, (view(k), view(k_cache)), (view(v), view(v_cache)), angles,
        call.block_tables, table_stride(call), call.seq_lens, new_lens,
        num_new, num_queries, *k_cache.shape[:2], call.capacity,
        len(rotary.cos) if rotary else 0, rotary.query_step if rotary else 0,
        NUM_HEADS=q.shape[2], NUM_KV_HEADS=num_kv_heads, HEADS=heads, K_DIM=head_dim,
        V_DIM=0 if values_in_keys(k_cache, v_cache) else v.shape[3],
        HALF=rotary.cos.shape[1] if rotary else 0, INTERLEAVED=bool(rotary and rotary.interleaved),
        PDL=runtime.hardware(q.device).has_pdl,
    )  # fmt: skip
    return call._replace(q=rotated, seq_lens=new_lens)


def fill_pages(pages: Pages, k: Tensor, v: Tensor, key_starts: Tensor) -> None:
    num_keys, num_heads, head_dim = k.shape
    page_size = pages.k_cache.shape[1]
    tokens = PAGE_TILE // triton.next_power_of_2(max(head_dim, v.shape[2]))
    runtime.launch(
        fill_pages_kernel, (len(pages.k_cache) * num_heads,), k.device,
        (view(k), view(pages.k_cache)), (view(v), view(pages.v_cache)), key_starts,
        pages.block_tables, pages.seq_lens, *pages.block_tables.shape, num_keys,
        NUM_HEADS=num_heads, K_DIM=head_dim, V_DIM=v.shape[2], PAGE_SIZE=page_size,
        TOKENS=min(max(tokens, 1), page_size), PDL=runtime.hardware(k.device).has_pdl,
    )  # fmt: skip
