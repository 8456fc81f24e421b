"""The random offsets of systematic sampling, as a hash of what they may depend on."""

import triton
import triton.language as tl

from pagedkv.attention.tiles import sampled as settings

MIX_STEP = tl.constexpr(settings.MIX_STEP)
MIX_FIRST = tl.constexpr(settings.MIX_FIRST)
MIX_SECOND = tl.constexpr(settings.MIX_SECOND)


@triton.jit
def stream_of(seed: tl.tensor, layer: tl.tensor, position: tl.tensor) -> tl.tensor:
    """What all draws of one row in one call start from."""
    return _mix(_mix(seed.to(tl.int64).to(tl.uint64)) ^ _pair(layer, position))


@triton.jit
def offset_of(stream: tl.tensor, head: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """A uniform draw from [0, 1)."""
    bits = _mix(stream ^ _pair(head, tile))
    return (bits >> 40).to(tl.int32).to(tl.float32) * 2.0**-24


@triton.jit
def _pair(high: tl.tensor, low: tl.tensor) -> tl.tensor:
    return (tl.cast(high, tl.uint64) << 32) | tl.cast(low, tl.uint64)


@triton.jit
def _mix(word: tl.tensor) -> tl.tensor:
    word += MIX_STEP
    word = (word ^ (word >> 30)) * MIX_FIRST
    word = (word ^ (word >> 27)) * MIX_SECOND
    return word ^ (word >> 31)
