"""The Triton kernels of sampled decode."""
