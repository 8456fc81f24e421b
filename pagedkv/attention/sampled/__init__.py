"""Sampled decode, which is approximate: it reads all of K, but only sampled rows of V."""

from pagedkv.attention.sampled.operators import exact_lengths, sample_long_rows, sampled_decode
from pagedkv.attention.sampled.settings import SampledAttention

__all__ = ["SampledAttention", "exact_lengths", "sample_long_rows", "sampled_decode"]
