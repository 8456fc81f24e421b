"""Reach a helper of the kernels from a test."""

import triton
import triton.language as tl

from pagedkv.engine.sampling.kernels import gumbel


@triton.jit
def store_gumbel(bits, noise):
    place = tl.program_id(0)
    tl.store(noise + place, gumbel(tl.load(bits + place).to(tl.uint32)))
