"""The Triton kernels behind `fused`."""
