"""The two warpgroups that add up the weighted values, each for half of the output's columns."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from pagedkv.attention.kernels.hopper.channel import Channel, receive, release
from pagedkv.attention.kernels.hopper.mla.common import Channels, first_item, locate, own_heads
from pagedkv.attention.kernels.hopper.mla.shapes import HEADS, KEYS, LATENT
from pagedkv.attention.kernels.schedule import NONE, Item, load_item
from pagedkv.attention.kernels.views import View

# ptxas refuses an instruction of 256 columns in a kernel that starts with 128 registers.
_OUTPUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 128, 16]))


@gluon.jit
def accumulate(
    items: gl.tensor,
    channels: Channels,
    out: View,
    partial_out: gl.tensor,
    NUM_HEADS: gl.constexpr,
) -> None:
    keys, factors, weights = channels
    num_tiles = 0
    num_items = 0
    item = first_item(items, NUM_HEADS)
    while item.row != NONE:
        acc = gl.full([HEADS, LATENT], 0, gl.float32, _OUTPUT)
        for _ in range(item.start, item.end, KEYS):
            values = keys.buffers.latent.index(receive(keys, num_tiles))
            acc = _rescale(acc, factors, num_tiles + num_items)
            tile = weights.buffers.index(receive(weights, num_tiles))
            acc = warpgroup_mma_wait(0, [warpgroup_mma(tile, values, acc, is_async=True)])
            release(keys, num_tiles)
            release(weights, num_tiles)
            num_tiles += 1
        acc = _rescale(acc, factors, num_tiles + num_items)
        _store(out, partial_out, item, acc, NUM_HEADS)
        num_items += 1
        item = load_item(items, item.link)


@gluon.jit
def _rescale(acc: gl.tensor, factors: Channel, count: gl.tensor) -> gl.tensor:
    acc *= factors.buffers.index(receive(factors, count)).load(gl.SliceLayout(1, _OUTPUT))[:, None]
    release(factors, count)
    return acc


@gluon.jit
def _store(
    out: View,
    partial_out: gl.tensor,
    item: Item,
    acc: gl.tensor,
    NUM_HEADS: gl.constexpr,
) -> None:
    if item.slot == NONE:
        result = acc.to(out.data.dtype.element_ty)
        # So that each store is of 16 bytes.
        result = gl.convert_layout(gl.convert_layout(result, _runs_of(4)), _runs_of(8))
        _store_heads(out, item.first_token, result, NUM_HEADS)
    else:
        slots = View(partial_out, 0, NUM_HEADS * LATENT, LATENT, 1)
        _store_heads(slots, item.slot, acc.to(partial_out.dtype.element_ty), NUM_HEADS)


@gluon.jit
def _store_heads(view: View, token: gl.tensor, tile: gl.tensor, NUM_HEADS: gl.constexpr) -> None:
    LAYOUT: gl.constexpr = tile.type.layout
    heads, valid = own_heads(NUM_HEADS, LAYOUT)
    dims = gl.arange(0, LATENT, gl.SliceLayout(0, LAYOUT)).to(gl.int64)[None, :]
    gl.store(locate(view, token, heads)[:, None] + dims * view.dim, tile, valid[:, None])


@gluon.constexpr_function
def _runs_of(length: int) -> gl.DistributedLinearLayout:
    """`_OUTPUT`, but that a thread holds `length` neighbouring columns in place of two."""
    by_thread = {4: (8, 4), 8: (8, 16)}[length]
    by_register = [column for column in (1, 2, 4, 8, 16, 32, 64, 256) if column not in by_thread]
    return gl.DistributedLinearLayout(
        reg_bases=[*([0, column] for column in by_register), [8, 0]],
        lane_bases=[*([0, column] for column in by_thread), [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0], [0, 128]],
        block_bases=[],
        shape=[HEADS.value, LATENT.value],
    )
