"""The warpgroup that multiplies queries by keys, and takes the online softmax in base 2."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from pagedkv.attention.kernels.hopper.channel import Channel, receive, reserve
from pagedkv.attention.kernels.hopper.compat import async_load, barrier
from pagedkv.attention.kernels.hopper.mla.common import (
    Channels,
    Vectors,
    first_item,
    locate,
    own_heads,
)
from pagedkv.attention.kernels.hopper.mla.shapes import HEADS, KEYS, LATENT, PIECE, ROPE
from pagedkv.attention.kernels.results import add_sink
from pagedkv.attention.kernels.schedule import NONE, Item, load_item
from pagedkv.attention.kernels.softmax import LN_2, LOG2_E, LOWEST, MINUS_INF
from pagedkv.attention.kernels.views import Results, View

_SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 16]))


class Scoring(NamedTuple):
    scale: gl.tensor  # positive
    slopes: gl.tensor | None  # ALiBi's: [batch, heads]
    slopes_stride: gl.tensor


@gluon.jit
def score(
    items: gl.tensor,
    channels: Channels,
    q: View,
    queries: Vectors,
    scoring: Scoring,
    results: Results,
    partial_lse: gl.tensor,
    NUM_HEADS: gl.constexpr,
) -> None:
    scale = scoring.scale * LOG2_E
    num_tiles = 0
    num_items = 0
    item = first_item(items, NUM_HEADS)
    while item.row != NONE:
        following = load_item(items, item.link)
        _fetch_queries(q, item.first_token, queries, NUM_HEADS)
        largest = gl.full([HEADS], LOWEST, gl.float32, gl.SliceLayout(1, _SCORES))
        sums = gl.full([HEADS, KEYS], 0, gl.float32, _SCORES)  # threads add up only at the end
        for first in range(item.start, item.end, KEYS):
            scores = _multiply(queries, channels.keys, num_tiles)
            if scoring.slopes is not None:
                scores = _add_alibi(scores, scoring, item, first, NUM_HEADS)
            if item.end - first < KEYS:
                scores = _mask(scores, item.end - first)
            new_largest = gl.maximum(largest, gl.max(scores, 1) * scale)
            decay = gl.exp2(largest - new_largest)
            largest = new_largest
            # Sent first, so that the output is rescaled while the weights are worked out.
            _send(channels.factors, num_tiles + num_items, decay, False)
            weights = gl.exp2(scores * scale - largest[:, None])
            _send(channels.weights, num_tiles, weights, True)
            sums = sums * decay[:, None] + weights
            num_tiles += 1
        total = gl.sum(sums, 1)
        normaliser, lse = gl.where(total == 0, 0.0, 1 / total), largest + gl.log2(total)
        if results.sinks is not None:  # noqa: SIM102 (the first is decided when compiling)
            if item.slot == NONE:
                heads, valid = own_heads(NUM_HEADS, _SCORES)
                share, lse = add_sink(lse, gl.load(results.sinks[0] + heads, valid, 0.0))
                normaliser *= share
        _send(channels.factors, num_tiles + num_items, normaliser, False)
        _store_lse(results, partial_lse, item, lse, NUM_HEADS)
        num_items += 1
        item = following


@gluon.jit
def _fetch_queries(q: View, token: gl.tensor, queries: Vectors, NUM_HEADS: gl.constexpr) -> None:
    """Rows that have no head become zeros."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    heads, valid = own_heads(NUM_HEADS, LAYOUT)
    rows = locate(q, token, heads)[:, None]
    latent = gl.arange(0, LATENT, gl.SliceLayout(0, LAYOUT))[None, :]
    rope = gl.arange(LATENT, LATENT + ROPE, gl.SliceLayout(0, LAYOUT))[None, :]
    async_load(queries.latent, rows + latent, valid[:, None])
    async_load(queries.rope, rows + rope, valid[:, None])
    async_copy.commit_group()
    async_copy.wait_group(0)
    fence_async_shared()
    barrier()


@gluon.jit
def _multiply(queries: Vectors, keys: Channel, tile: gl.tensor) -> gl.tensor:
    stage = receive(keys, tile)
    latent = keys.buffers.latent.index(stage).permute([1, 0])
    rope = keys.buffers.rope.index(stage).permute([1, 0])
    scores = gl.full([HEADS, KEYS], 0, gl.float32, _SCORES)
    scores = warpgroup_mma(queries.latent, latent, scores, use_acc=False, is_async=True)
    scores = warpgroup_mma(queries.rope, rope, scores, is_async=True)
    return warpgroup_mma_wait(0, [scores])


@gluon.jit
def _add_alibi(
    scores: gl.tensor, scoring: Scoring, item: Item, first: gl.tensor, NUM_HEADS: gl.constexpr
) -> gl.tensor:
    """To the tile at key `first`, before it is scaled. The last piece's keys follow a gap."""
    heads, valid = own_heads(NUM_HEADS, _SCORES)
    slopes = scoring.slopes + item.row.to(gl.int64) * scoring.slopes_stride + heads
    slope = gl.load(slopes, valid, 0.0).to(gl.float32) / scoring.scale
    columns = gl.arange(0, KEYS, gl.SliceLayout(0, _SCORES))[None, :]
    num_keys = item.end - first
    gap = gl.where(columns < num_keys - num_keys % PIECE, 0, PIECE - num_keys % PIECE)
    return scores - slope[:, None] * (item.seq_len - 1 - first - columns + gap).to(gl.float32)


@gluon.jit
def _mask(scores: gl.tensor, num_keys: gl.tensor) -> gl.tensor:
    """Give -inf to the gap that the loaders leave in the last piece, and to the pieces after."""
    columns = gl.arange(0, KEYS, gl.SliceLayout(0, _SCORES))[None, :]
    rest = num_keys % PIECE
    gap_start = num_keys - rest
    end = gap_start + PIECE
    is_key = (columns < gap_start) | ((columns >= end - rest) & (columns < end))
    return gl.where(is_key, scores, MINUS_INF)


@gluon.jit
def _send(channel: Channel, count: gl.tensor, message: gl.tensor, FOR_MMA: gl.constexpr) -> None:
    stage = reserve(channel, count)
    channel.buffers.index(stage).store(message.to(channel.buffers.dtype))
    if FOR_MMA:
        fence_async_shared()
    barrier()  # one thread arrives for all
    mbarrier.arrive(channel.full.index(stage))


@gluon.jit
def _store_lse(
    results: Results, partial_lse: gl.tensor, item: Item, lse: gl.tensor, NUM_HEADS: gl.constexpr
) -> None:
    heads, valid = own_heads(NUM_HEADS, _SCORES)
    if item.slot != NONE:
        gl.store(partial_lse + item.slot.to(gl.int64) * NUM_HEADS + heads, lse, valid)
    elif results.lse is not None:
        gl.store(locate(results.lse, item.first_token, heads), lse * LN_2, valid)
