"""Copy packed keys into pages, since the fast kernels need every row to start a block.

Row i begins at page `key_starts[i] // PAGE_SIZE + i`. That leaves each row enough pages, and the
host can size the copy without knowing a length.
"""

import torch
from torch import Tensor

from pagedkv.attention import dispatch
from pagedkv.attention.call import Pages, Write
from pagedkv.attention.flash_attn import paths
from pagedkv.errors import InvalidArgumentError

PAGE_SIZE = 64


def to_pages(k: Tensor, v: Tensor, key_starts: Tensor) -> Pages:
    """`k` and `v` are [tokens, kv_heads, dim], and row i's begin at `key_starts[i]`."""
    num_keys, batch_size = k.shape[0], key_starts.shape[0] - 1
    if paths.can_read(key_starts):
        bounded = [0, *key_starts.tolist(), num_keys]
        if bounded != sorted(bounded):
            raise InvalidArgumentError(
                f"cu_seqlens_k must never fall, and must lie within the {num_keys} tokens of k"
            )
    num_pages = num_keys // PAGE_SIZE + batch_size
    pages = Pages(
        k.new_empty(num_pages, PAGE_SIZE, *k.shape[1:]),
        v.new_empty(num_pages, PAGE_SIZE, *v.shape[1:]),
        k.new_empty(batch_size, num_keys // PAGE_SIZE + 1, dtype=torch.int32),
        k.new_empty(batch_size, dtype=torch.int32),
    )
    if batch_size == 0:
        return pages
    if paths.uses_kernel(k):
        from pagedkv.attention.launch.append import fill_pages

        fill_pages(pages, k, v, key_starts)
    else:
        _fill_in_torch(pages, k, v, key_starts)
    return pages


def _fill_in_torch(pages: Pages, k: Tensor, v: Tensor, key_starts: Tensor) -> None:
    batch_size, width = pages.block_tables.shape
    first_pages = key_starts // PAGE_SIZE + torch.arange(batch_size + 1, device=k.device)
    pages.block_tables.copy_(first_pages[:-1, None] + torch.arange(width, device=k.device))
    pages.seq_lens.copy_(key_starts.diff())
    tokens = torch.arange(k.shape[0], device=k.device)
    rows = torch.searchsorted(key_starts, tokens, right=True) - 1
    slots = first_pages[rows] * PAGE_SIZE + tokens - key_starts[rows]
    slots = slots.where((rows >= 0) & (rows < batch_size), -1)
    write = Write(k, v, pages.k_cache, pages.v_cache, slots, None, None)
    dispatch.write_kv(write, None, validate=False)
