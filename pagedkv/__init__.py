"""A paged KV cache, Triton attention kernels and a continuous-batching engine."""

__version__ = "0.1.0"
