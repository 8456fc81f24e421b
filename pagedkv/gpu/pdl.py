"""Programmatic dependent launch, which hides the gap between two kernels on Hopper and later."""

import triton
import triton.language as tl
from triton.language.extra import cuda


@triton.jit
def wait_for_predecessor(PDL: tl.constexpr) -> None:
    """Block until every earlier kernel of the stream has ended and its writes are visible."""
    if PDL:
        cuda.gdc_wait()


@triton.jit
def release_successor(PDL: tl.constexpr) -> None:
    """Let the next kernel take its place on the SMs; it runs up to its own wait."""
    if PDL:
        cuda.gdc_launch_dependents()
