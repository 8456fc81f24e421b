"""Attention operators over plain tensors: paged decode, paged prefill and dense attention."""

from pagedkv.attention.backends import BackendInfo, available_backends
from pagedkv.attention.operators import fmha, merge_states, paged_decode, paged_prefill, write_kv
from pagedkv.attention.plan import DecodePlan
from pagedkv.attention.sampled import sampled_decode
from pagedkv.attention.sharded import ShardedDecoder

__all__ = [
    "BackendInfo",
    "DecodePlan",
    "ShardedDecoder",
    "available_backends",
    "fmha",
    "merge_states",
    "paged_decode",
    "paged_prefill",
    "sampled_decode",
    "write_kv",
]
