"""Calls that launch every portable kernel, for compiling without a GPU."""

import torch

from pagedkv.attention import fmha, merge_states, paged_decode, paged_prefill, write_kv
from pagedkv.attention.backends import triton_backend
from pagedkv.attention.hopper import prefill as hopper
from tests.attention.reference import make_batch, make_plan

TRITON = {"backend": "triton"}


def use_portable_kernels():
    triton_backend.why_unavailable = lambda device: None
    hopper.supports = lambda call: False


def every_kernel():
    use_portable_kernels()
    batch = make_batch("cpu", [40, 9], heads=(8, 2), dims=(128, 128), dtype=torch.bfloat16)
    out, lse = paged_decode(*batch.decode, num_splits=2, return_lse=True, **TRITON)
    merge_states(out, lse, **TRITON)
    plan = make_plan(batch, max_seq_len=2**20, share_prefixes=True)
    plan.update(batch.block_tables, batch.seq_lens)
    paged_decode(*batch.decode, plan=plan, return_lse=True, **TRITON)
    write_kv(*batch.rows[1], batch.k_cache, batch.v_cache, torch.arange(9), **TRITON)
    batch = make_batch("cpu", [40, 9], [20, 2], dims=(64, 64), dtype=torch.float16)
    paged_prefill(*batch.prefill, soft_cap=30.0, **TRITON)
    fmha(batch.k_cache, batch.k_cache, batch.v_cache, **TRITON)


def large_heads():
    use_portable_kernels()
    for dims in [(256, 256), (576, 512)]:
        batch = make_batch("cpu", [40], heads=(16, 1), dims=dims, dtype=torch.bfloat16)
        paged_decode(*batch.decode, num_splits=1, **TRITON)
    dense = torch.zeros(1, 1, 40, 256, dtype=torch.bfloat16)
    fmha(dense, dense, dense, **TRITON)


def large_groups():
    use_portable_kernels()
    for heads, dims in [((64, 1), (192, 128)), ((32, 1), (160, 160))]:
        batch = make_batch("cpu", [40], heads=heads, dims=dims, dtype=torch.bfloat16)
        paged_decode(*batch.decode, num_splits=1, **TRITON)
