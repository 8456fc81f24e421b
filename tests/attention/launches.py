"""Calls that launch every portable kernel, for compiling without a GPU."""

import os

import torch

from pagedkv.attention import fmha, merge_states, paged_decode, paged_prefill, write_kv
from pagedkv.attention.backends import hopper_choice, triton_backend
from pagedkv.gpu import runtime
from tests.attention.reference import FP8, make_batch, make_plan

TRITON = {"backend": "triton"}


def use_portable_kernels():
    triton_backend.why_unavailable = lambda device: None
    os.environ[hopper_choice.VARIABLE] = "portable"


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


def sinks_and_alibi():
    use_portable_kernels()
    options = {"sinks": torch.ones(8), "alibi_slopes": torch.ones(8), **TRITON}
    shape = {"heads": (8, 2), "dims": (128, 128), "dtype": torch.bfloat16}
    batch = make_batch("cpu", [40, 9], **shape)
    plan = make_plan(batch, max_seq_len=2**20, share_prefixes=True)
    plan.update(batch.block_tables, batch.seq_lens)
    prompts = make_batch("cpu", [40, 9], [20, 2], **shape)
    for return_lse in False, True:
        paged_decode(*batch.decode, plan=plan, return_lse=return_lse, **options)
        paged_prefill(*prompts.prefill, return_lse=return_lse, **options)


def decode_and_prefill(heads, dims, dtype=torch.bfloat16, **options):
    """The two kernels that stage tiles of the cache in shared memory."""
    use_portable_kernels()
    batch = make_batch("cpu", [40], heads=heads, dims=dims, dtype=dtype, **options)
    paged_decode(*batch.decode, num_splits=1, **TRITON)
    batch = make_batch("cpu", [40], [20], heads=heads, dims=dims, dtype=dtype, **options)
    paged_prefill(*batch.prefill, **TRITON)


def common_heads():
    decode_and_prefill((32, 8), (128, 128))
    decode_and_prefill((9, 3), (64, 64))


def large_heads():
    decode_and_prefill((16, 8), (256, 256))
    decode_and_prefill((16, 1), (576, 512))
    decode_and_prefill((128, 1), (576, 512), mla=True)
    dense = torch.zeros(1, 1, 40, 256, dtype=torch.bfloat16)
    fmha(dense, dense, dense, **TRITON)


def large_groups():
    decode_and_prefill((64, 1), (192, 128))
    decode_and_prefill((32, 1), (160, 160))


def other_types():
    decode_and_prefill((32, 8), (128, 128), torch.float32)
    if runtime.INTERPRETER.capability >= 89:
        decode_and_prefill((32, 8), (128, 128), kv_dtype=FP8)
