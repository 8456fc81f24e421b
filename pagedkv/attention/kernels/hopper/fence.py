"""TMA copies that end at any token, and fill the rest of their box with zeros.

A fenced descriptor of a cache has three axes of tokens. A copy starts so near the end of the third
that only the wanted tokens are in bounds. The second moves them to where they lie, in steps that
divide both a token's stride and a block's. The first takes the third's length off the address
again, which wraps around at 2^64. The method is that of `triton.tools.ragged_tma`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

FENCE = tl.constexpr(2**30)  # the length of the third axis


class Steps(NamedTuple):
    """Along the second axis, to the next block and to the next token."""

    block: tl.tensor
    token: tl.tensor


@triton.jit
def fenced_corner(
    steps: Steps, block: tl.tensor, offset: tl.tensor, PIECE: tl.constexpr
) -> tl.tuple:
    """A piece's three indices. `offset` is `find_piece`'s: early by the keys that it lacks."""
    count = tl.where(offset > -PIECE, PIECE - (-offset & (PIECE - 1)), 0)
    length = tl.cast(FENCE, tl.int32)
    return length, block * steps.block + (offset + PIECE) * steps.token, length - count
