"""Calls with `batch_invariant`, for compiling without a GPU."""

import torch

from pagedkv.attention import fmha, paged_decode, paged_prefill
from pagedkv.attention.backends import triton_backend
from pagedkv.gpu import runtime
from tests.attention.launches import use_portable_kernels
from tests.attention.reference import FP8, make_batch

INVARIANT = {"backend": "triton", "batch_invariant": True}


def decode_and_prefill(options=None, heads=(32, 8), dims=(128, 128), **shape):
    triton_backend.why_unavailable = lambda device: None
    shape = {"heads": heads, "dims": dims, "dtype": torch.bfloat16} | shape
    paged_decode(*make_batch("cpu", [40], **shape).decode, **INVARIANT, **options or {})
    paged_prefill(*make_batch("cpu", [40], [20], **shape).prefill, **INVARIANT, **options or {})


def usual():
    decode_and_prefill(block_size=128)


def hopper():
    usual()
    options = {"window": 9, "soft_cap": 5.0, "sinks": torch.ones(9), "alibi_slopes": torch.ones(9)}
    decode_and_prefill(options | {"return_lse": True}, (9, 3), (64, 64))
    dense = torch.zeros(1, 1, 40, 256, dtype=torch.bfloat16)
    fmha(dense, dense, dense, **INVARIANT)


def portable():
    use_portable_kernels()
    decode_and_prefill({"window": 9, "sinks": torch.ones(32)})
    decode_and_prefill(dtype=torch.float32)
    decode_and_prefill(None, (16, 1), (576, 512), mla=True)
    if runtime.INTERPRETER.capability >= 89:
        decode_and_prefill(kv_dtype=FP8)
    dense = torch.zeros(1, 1, 40, 256, dtype=torch.bfloat16)
    fmha(dense, dense, dense, **INVARIANT)
