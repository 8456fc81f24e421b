"""TMA copies that end at any token, and fill the rest of their box with zeros.

A fenced descriptor of a cache has three axes of tokens. A copy starts so near the end of the third
that only the wanted tokens are in bounds. The second moves them to where they lie. The first takes
the third's length off the address again, which wraps around at 2^64. The method is that of
`triton.tools.ragged_tma`.
"""

import triton
import triton.language as tl

FENCE = tl.constexpr(2**30)  # the length of the third axis


@triton.jit
def fenced_corner(block_start: tl.tensor, offset: tl.tensor, PIECE: tl.constexpr) -> tl.tuple:
    """A piece's three indices. `offset` is `find_piece`'s: early by the keys that it lacks."""
    count = tl.where(offset > -PIECE, PIECE - (-offset & (PIECE - 1)), 0)
    length = tl.cast(FENCE, tl.int32)
    return length, block_start + offset + PIECE, length - count
