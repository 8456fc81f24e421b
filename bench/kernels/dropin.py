"""The flash-attn drop-in as a contestant, and the operator calls that do the same work."""

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.kernels.contestant import Attend
from pagedkv.attention import paged_decode, write_kv
from pagedkv.attention.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from pagedkv.tuning.inputs import Inputs


def decode(inputs: Inputs) -> Attend:
    q, lengths, tables = inputs.q[:, None], inputs.seq_lens, inputs.block_tables
    return lambda k, v: flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, block_table=tables)


def append_and_decode(inputs: Inputs) -> Attend:
    """Each row's last key is stored again, and rotated by no angle, so the result is the same."""
    _, *new = _last_keys(inputs)
    assert inputs.block_tables is not None
    capacity = inputs.block_tables.shape[1] * inputs.caches[0][0].shape[1]
    cos = inputs.q.new_ones(capacity, inputs.case.head_dim // 2)
    q, k_new, v_new = (tensor[:, None] for tensor in (inputs.q, *new))
    arguments = k_new, v_new, cos, torch.zeros_like(cos), inputs.seq_lens - 1
    return lambda k, v: flash_attn_with_kvcache(
        q, k, v, *arguments, block_table=inputs.block_tables, rotary_interleaved=False
    )


def write_and_decode(inputs: Inputs) -> Attend:
    slots, k_new, v_new = _last_keys(inputs)

    def attend(k: Tensor, v: Tensor) -> Tensor:
        write_kv(k_new, v_new, k, v, slots)
        return paged_decode(inputs.q, k, v, inputs.block_tables, inputs.seq_lens)

    return attend


def varlen(inputs: Inputs) -> Attend:
    """Over the block table, or over packed keys where the case is dense."""
    case, tables = inputs.case, inputs.block_tables
    key_starts = F.pad(inputs.seq_lens.cumsum(0, dtype=torch.int32), (1, 0))
    rows = inputs.query_starts, key_starts, max(n for n, _ in case.rows), max(case.seq_lens)
    packed = {}
    if tables is None:
        packed = {k.data_ptr(): (k.flatten(0, 1), v.flatten(0, 1)) for k, v in inputs.caches}

    def attend(k: Tensor, v: Tensor) -> Tensor:
        k, v = packed.get(k.data_ptr(), (k, v))
        return flash_attn_varlen_func(inputs.q, k, v, *rows, causal=case.causal, block_table=tables)

    return attend


def _last_keys(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    """The slot, key and value of each row's last token in the first copy of the cache."""
    assert inputs.block_tables is not None
    k_cache, v_cache = inputs.caches[0]
    positions, block_size = inputs.seq_lens.long() - 1, k_cache.shape[1]
    blocks = inputs.block_tables.gather(1, positions[:, None] // block_size)[:, 0].long()
    offsets = positions % block_size
    return blocks * block_size + offsets, k_cache[blocks, offsets], v_cache[blocks, offsets]
