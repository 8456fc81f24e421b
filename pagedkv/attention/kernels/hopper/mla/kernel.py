"""The MLA kernel: lay out shared memory, then split into loaders, a scorer and accumulators.

    loaders (4 warps) --keys--> scorer (4 warps) --factors, weights--> accumulators (8 warps)
            ^                                                                  |
            +------------------------ the tile is free ------------------------+

The output of 64 heads takes half of an SM's registers, so it has two warpgroups to itself. The
queries and two tiles of keys take nearly all of its shared memory. Each kind of warp follows the
worker's chain of items on its own, so that they need to exchange nothing but tiles.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from pagedkv.attention.kernels.hopper.channel import open_channel
from pagedkv.attention.kernels.hopper.mla.accumulator import accumulate
from pagedkv.attention.kernels.hopper.mla.common import Channels, Vectors
from pagedkv.attention.kernels.hopper.mla.loader import Pages, load_keys
from pagedkv.attention.kernels.hopper.mla.prefetch import prefetch_first_tiles
from pagedkv.attention.kernels.hopper.mla.scorer import Scoring, score
from pagedkv.attention.kernels.hopper.mla.shapes import HEADS, KEYS, LATENT, ROPE
from pagedkv.attention.kernels.hopper.pieces import Tables
from pagedkv.attention.kernels.views import Partials, Results, View
from pagedkv.gpu.pdl import release_successor, wait_for_predecessor

_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16))
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit(
    do_not_specialize=["table_stride", "slopes_stride", "num_rows", "capacity", "num_blocks"],
    do_not_specialize_on_alignment=["tables", "slopes"],
)
def mla_split_kernel(
    q: View,
    keys: View,
    cache: tma.tensor_descriptor,
    tables: gl.tensor | None,
    table_stride: gl.tensor,
    items: gl.tensor,
    results: Results,
    partials: Partials,
    scale: gl.tensor,
    slopes: gl.tensor | None,
    slopes_stride: gl.tensor,
    num_rows: gl.tensor,
    capacity: gl.tensor,
    num_blocks: gl.tensor,
    NUM_HEADS: gl.constexpr,
    BLOCK_SIZE: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    queries = Vectors(
        gl.allocate_shared_memory(cache.dtype, [HEADS, LATENT], _SWIZZLED),
        gl.allocate_shared_memory(cache.dtype, [HEADS, ROPE], _SWIZZLED),
    )
    channels = _open_channels(cache.dtype)
    pages = Pages(cache, Tables(tables, table_stride))
    scoring = Scoring(scale, slopes, slopes_stride)

    limits = num_rows, capacity, num_blocks
    prefetch_first_tiles(items, keys, tables, table_stride, limits, NUM_HEADS, BLOCK_SIZE)
    wait_for_predecessor(PDL)
    release_successor(PDL)
    gl.warp_specialize(
        [
            (accumulate, (items, channels, results.out, partials.out, NUM_HEADS)),
            (score, (items, channels, q, queries, scoring, results, partials.lse, NUM_HEADS)),
            (load_keys, (items, channels.keys, pages, 0, NUM_HEADS, BLOCK_SIZE)),
            (load_keys, (items, channels.keys, pages, 1, NUM_HEADS, BLOCK_SIZE)),
            (load_keys, (items, channels.keys, pages, 2, NUM_HEADS, BLOCK_SIZE)),
            (load_keys, (items, channels.keys, pages, 3, NUM_HEADS, BLOCK_SIZE)),
        ],
        worker_num_warps=[4, 1, 1, 1, 1],
        worker_num_regs=[136, 40, 40, 40, 40],  # which leaves 168 for the accumulators
    )


@gluon.jit
def _open_channels(dtype: gl.constexpr) -> Channels:
    """Each has one reader that releases it: the accumulators, which are the last to need it."""
    keys = Vectors(
        gl.allocate_shared_memory(dtype, [2, KEYS, LATENT], _SWIZZLED),
        gl.allocate_shared_memory(dtype, [2, KEYS, ROPE], _SWIZZLED),
    )
    factors = gl.allocate_shared_memory(gl.float32, [2, HEADS], _PLAIN)
    weights = gl.allocate_shared_memory(dtype, [1, HEADS, KEYS], _SWIZZLED)
    channels = Channels(
        open_channel(keys, STAGES=2, READERS=1),
        open_channel(factors, STAGES=2, READERS=1),
        open_channel(weights, STAGES=1, READERS=1),
    )
    fence_async_shared()  # TMA must see the barriers as they were set up
    return channels
