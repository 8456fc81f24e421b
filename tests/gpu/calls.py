"""A call of each kind that is prepared. Each function makes new tensors of the same shapes."""

import functools

import torch

from pagedkv.attention import fmha, merge_states, paged_decode, paged_prefill, write_kv
from pagedkv.attention.flash_attn import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
)
from tests.attention.reference import FP8, make_batch, make_plan

SHAPE = {"heads": (8, 2), "dims": (128, 128), "dtype": torch.bfloat16}
MLA = {"heads": (16, 1), "dims": (576, 512), "dtype": torch.bfloat16, "mla": True}


def _batch(device, seed, query_lens=None, **shape):
    return make_batch(device, [3000, 40], query_lens, seed=seed, **(SHAPE | shape))


def _random(device, seed, *shape):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator).to(device, torch.bfloat16)


@functools.cache
def _plan(device, **options):
    return make_plan(_batch(device, 0), max_seq_len=2**20, **options)


def decode(device, seed):
    return paged_decode, _batch(device, seed).decode, {"return_lse": True}


def planned_decode(device, seed, share_prefixes=False):
    batch, plan = _batch(device, seed), _plan(device, share_prefixes=share_prefixes)
    plan.update(batch.block_tables, batch.seq_lens)
    options = {"plan": plan, "out": torch.empty_like(batch.q), "return_lse": True}
    return paged_decode, batch.decode, options


def cascade_decode(device, seed):
    return planned_decode(device, seed, share_prefixes=True)


def decode_with_options(device, seed):
    tensors = {name: _random(device, seed, 8).abs() for name in ("sinks", "alibi_slopes")}
    options = {"k_scale": torch.full((), 1.0 + seed, device=device), "v_scale": 0.5, "window": 90}
    batch = _batch(device, seed, kv_dtype=FP8)
    return paged_decode, batch.decode, {"num_splits": 3, "soft_cap": 9.0, **tensors, **options}


def mla_decode(device, seed):
    return paged_decode, _batch(device, seed, **MLA).decode, {}


def hinted_prefill(device, seed):
    return paged_prefill, _batch(device, seed, [32, 32]).prefill, {"max_query_len": 32}


def mixed_batch(device, seed):
    return paged_prefill, _batch(device, seed, [1, 32]).prefill, {}


def portable_prefill(device, seed):
    batch = _batch(device, seed, [1, 32], block_size=4)
    return paged_prefill, batch.prefill, {"return_lse": True}


def invariant_decode(device, seed):
    return paged_decode, _batch(device, seed).decode, {"batch_invariant": True}


def invariant_prefill(device, seed):
    return paged_prefill, _batch(device, seed, [1, 32]).prefill, {"batch_invariant": True}


def dense(device, seed):
    return fmha, _random(device, seed, 3, 2, 4, 70, 128).unbind(), {"return_lse": True}


def write(device, seed):
    caches = torch.zeros(2, 4, 16, 2, 128, dtype=torch.bfloat16, device=device)
    slots = torch.arange(9, device=device) + seed
    return write_kv, (*_random(device, seed, 2, 9, 2, 128), *caches, slots), {}


def merge(device, seed):
    return merge_states, (_random(device, seed, 3, 5, 64), _random(device, seed, 3, 5).float()), {}


def drop_in_append(device, seed):
    q, k_cache, v_cache, tables, seq_lens = _batch(device, seed).decode
    new, angles = _random(device, seed, 2, 2, 1, 2, 128), _random(device, seed, 2, 4096, 32)
    options = {"cache_seqlens": seq_lens - 1, "block_table": tables, "window_size": [-1, 0]}
    return flash_attn_with_kvcache, (q[:, None], k_cache, v_cache, *new, *angles), options


def drop_in_varlen(device, seed):
    q, k, v, tables, seq_lens, starts = _batch(device, seed, [32, 32]).prefill
    options = {"block_table": tables, "seqused_k": seq_lens, "causal": True}
    return flash_attn_varlen_func, (q, k, v, starts, None, 32, 3000), options


def drop_in_packed(device, seed):
    """The keys are copied into pages, so TMA descriptors point into the scratch."""
    q, (k, v) = _random(device, seed, 64, 8, 128), _random(device, seed, 2, 64, 2, 128)
    starts = torch.tensor([0, 32, 64], dtype=torch.int32, device=device)
    return flash_attn_varlen_func, (q, k, v, starts, starts, 32, 32), {"causal": True}


def drop_in_dense(device, seed):
    return flash_attn_func, _random(device, seed, 3, 2, 70, 4, 128).unbind(), {}


EVERY = [
    decode, planned_decode, cascade_decode, decode_with_options, mla_decode,
    hinted_prefill, mixed_batch, portable_prefill, dense, write, merge,
    invariant_decode, invariant_prefill,
    drop_in_append, drop_in_varlen, drop_in_packed, drop_in_dense,
]  # fmt: skip
