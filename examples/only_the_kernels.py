"""Use only the kernels, on tensors of your own: by the operators, and by flash-attn's names."""

import torch

from pagedkv.attention import paged_decode, paged_prefill, write_kv
from pagedkv.attention.flash_attn import flash_attn_with_kvcache

NUM_BLOCKS, BLOCK_SIZE, NUM_HEADS, NUM_KV_HEADS, HEAD_DIM = 8, 16, 8, 2, 64

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
torch.manual_seed(0)


def project(num_tokens):
    """Stands in for a model's QKV projection."""
    fused = torch.randn(num_tokens, NUM_HEADS + 2 * NUM_KV_HEADS, HEAD_DIM, dtype=torch.bfloat16)
    return fused.split([NUM_HEADS, NUM_KV_HEADS, NUM_KV_HEADS], dim=1)


def slots(rows, positions):
    return block_tables[rows, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE


caches = torch.zeros(2, NUM_BLOCKS, BLOCK_SIZE, NUM_KV_HEADS, HEAD_DIM, dtype=torch.bfloat16)
block_tables = torch.tensor([[5, 2], [7, -1]])  # an entry past a row's end is never read
lengths = torch.tensor([20, 6])

# Two prompts in one ragged batch.
q, k, v = project(26)
rows, positions = torch.repeat_interleave(lengths), torch.cat([torch.arange(20), torch.arange(6)])
write_kv(k, v, *caches, slots(rows, positions))
out = paged_prefill(q, *caches, block_tables, lengths, query_starts=torch.tensor([0, 20, 26]))
print("prefill:", list(out.shape))

# One more token for each.
q, k, v = project(2)
before = caches.clone()
write_kv(k, v, *caches, slots(torch.arange(2), lengths))
out = paged_decode(q, *caches, block_tables, lengths + 1)
print("decode:", list(out.shape))

# The same step as code written for flash-attn makes it.
same = flash_attn_with_kvcache(
    q[:, None], *before, k[:, None], v[:, None], cache_seqlens=lengths, block_table=block_tables
)
torch.testing.assert_close((same[:, 0], before), (out, caches))
print("flash_attn_with_kvcache agrees")
