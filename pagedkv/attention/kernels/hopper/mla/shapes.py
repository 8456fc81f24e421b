"""The sizes that the MLA kernel is built around."""

import triton.language as tl

LATENT = tl.constexpr(512)  # the front of a key, which is also its value
ROPE = tl.constexpr(64)  # the rest of it
HEADS = tl.constexpr(64)  # in a program: the rows of a warpgroup's product
KEYS = tl.constexpr(64)  # in a tile
PIECE = tl.constexpr(16)  # keys of a tile that one loader fetches; a piece lies in one block
SLAB = tl.constexpr(64)  # columns in a 128-byte swizzle, the widest that one TMA copy moves
