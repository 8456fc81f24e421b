"""Host code that turns a checked call into launches of the Triton kernels."""
