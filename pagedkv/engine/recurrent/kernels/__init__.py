"""The Triton kernels behind `launch`, over states that lie in slots of a pool.

The strides between tokens and between slots are free. All else is contiguous.
"""
