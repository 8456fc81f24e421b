"""A kernel that lets its successor start, and only much later writes what that one reads."""

import triton
import triton.language as tl

from pagedkv.gpu.pdl import release_successor


@triton.jit
def late_write_kernel(source, target, delay, SIZE: tl.constexpr, PDL: tl.constexpr):
    release_successor(PDL)
    for _ in range(delay):
        tl.load(source, volatile=True)
    tl.store(target + tl.arange(0, SIZE), tl.load(source + tl.arange(0, SIZE)))
