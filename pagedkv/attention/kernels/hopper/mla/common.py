"""What the kernel's three kinds of warp share: their buffers, and their part of the work."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from pagedkv.attention.kernels.hopper.channel import Channel
from pagedkv.attention.kernels.hopper.mla.shapes import HEADS
from pagedkv.attention.kernels.schedule import Item, load_item
from pagedkv.attention.kernels.views import View


class Vectors(NamedTuple):
    """Queries or keys in shared memory, in two parts, since every size is a power of two."""

    latent: gl.shared_memory_descriptor
    rope: gl.shared_memory_descriptor


class Channels(NamedTuple):
    keys: Channel  # Vectors of KEYS keys
    factors: Channel  # [HEADS], to multiply the output by: before each tile, and after the last
    weights: Channel  # [HEADS, KEYS]


@gluon.jit
def first_item(items: gl.tensor, NUM_HEADS: gl.constexpr) -> Item:
    """A worker's head tiles are neighbours, so they run together and one reads the keys from L2."""
    return load_item(items, gl.program_id(0) // gl.cdiv(NUM_HEADS, HEADS))


@gluon.jit
def own_heads(NUM_HEADS: gl.constexpr, LAYOUT: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The head in each row of this program's tiles, and whether there is such a head."""
    head_tile = gl.program_id(0) % gl.cdiv(NUM_HEADS, HEADS)
    heads = head_tile * HEADS + gl.arange(0, HEADS, gl.SliceLayout(1, LAYOUT))
    return heads, heads < NUM_HEADS


@gluon.jit
def locate(view: View, token: gl.tensor, heads: gl.tensor) -> gl.tensor:
    """Pointers to the start of some heads of a tensor [tokens, heads, dim]."""
    return view.data + token.to(gl.int64) * view.token + heads.to(gl.int64) * view.head
