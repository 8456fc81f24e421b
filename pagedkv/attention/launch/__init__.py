"""Host code that turns a checked call into launches of the portable Triton kernels."""

from pagedkv.attention.launch import elementwise, prefill, split_kv

__all__ = ["elementwise", "prefill", "split_kv"]
