"""The warpgroup that attends: 64 rows of queries, held in registers, to one tile at a time."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from pagedkv.attention.kernels.head_tiles import Rows, describe_rows, own_queries
from pagedkv.attention.kernels.hopper.channel import Channel, receive, release
from pagedkv.attention.kernels.hopper.softmax import (
    finish_softmax,
    pack_operand,
    product_layout,
    scale_rows,
    scale_rows_unless_ones,
    start_softmax,
    unpack_operand,
)
from pagedkv.attention.kernels.hopper.split.loader import Chain, first_item, tile_starts
from pagedkv.attention.kernels.hopper.split.weights import Options, describe_sight, weigh
from pagedkv.attention.kernels.results import add_sink
from pagedkv.attention.kernels.schedule import NONE, Item, load_item
from pagedkv.attention.kernels.softmax import (
    LN_2,
    LOG2_E,
)
from pagedkv.attention.kernels.views import Partials, Results, View, locate
from pagedkv.gpu.pdl import release_successor


class Span(NamedTuple):
    """Some of an item's queries, which fit a tile."""

    first: gl.tensor
    count: gl.tensor


@gluon.jit
def consume(
    chain: Chain,
    q: View,
    keys: Channel,
    values: Channel,
    results: Results,
    partials: Partials,
    options: Options,
    L: gl.constexpr,
    QUERIES: gl.constexpr,
) -> None:
    """Items are read two ahead, and queries one ahead, so that it never waits for either."""
    inputs, outputs = (keys, values), (results, partials)
    count = 0
    item = first_item(chain)
    release_successor(True)
    words = _load_queries(q, item, Span(0, item.num_queries), chain, L, QUERIES)
    following = load_item(chain.items, gl.where(item.row == NONE, NONE, item.link))
    while item.row != NONE:
        next_words = _load_queries(q, following, Span(0, following.num_queries), chain, L, QUERIES)
        third = load_item(chain.items, gl.where(following.row == NONE, NONE, following.link))
        if chain.max_queries is None:
            span = Span(0, 1)
            count = _attend(words, item, span, count, chain, inputs, outputs, options, L, QUERIES)
        else:
            item, first, last = own_queries(item, chain.max_queries, chain.window)
            for query in range(first, last, chain.max_queries):
                span = Span(query, gl.minimum(last - query, chain.max_queries))
                if query > 0:
                    words = _load_queries(q, item, span, chain, L, QUERIES)
                count = _attend(
                    words, item, span, count, chain, inputs, outputs, options, L, QUERIES
                )
        item, following, words = following, third, next_words


@gluon.constexpr_function
def _words_layout(columns: int) -> gl.DistributedLinearLayout:
    """The left operand of a product, with two neighbouring values in each int32."""
    registers = [[8, 0], *([0, word] for word in (4, 8, 16, 32) if word < columns // 2)]
    lanes = [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, columns // 2])


@gluon.jit
def _rows(chain: Chain, LAYOUT: gl.constexpr, L: gl.constexpr, QUERIES: gl.constexpr) -> Rows:
    return describe_rows(gl.arange(0, 64, gl.SliceLayout(1, LAYOUT)), chain.place, L, QUERIES)


@gluon.jit
def _load_queries(
    q: View, item: Item, span: Span, chain: Chain, L: gl.constexpr, QUERIES: gl.constexpr
) -> gl.tensor:
    LAYOUT: gl.constexpr = _words_layout(L.head_dim)
    rows = _rows(chain, LAYOUT, L, QUERIES)
    valid = rows.has_head & (rows.query < span.count) & (item.row != NONE)
    heads = locate(q, 0, item.first_token + span.first + rows.query, rows.head)
    words = heads.to(gl.pointer_type(gl.int32), bitcast=True)[:, None]
    columns = gl.arange(0, L.head_dim // 2, gl.SliceLayout(0, LAYOUT))[None, :]
    return gl.load(words + columns, valid[:, None], 0)


@gluon.jit
def _attend(
    words: gl.tensor,
    item: Item,
    span: Span,
    count: gl.tensor,
    chain: Chain,
    inputs: gl.tuple,
    outputs: gl.tuple,
    options: Options,
    L: gl.constexpr,
    QUERIES: gl.constexpr,
) -> gl.tensor:
    """Attend to the item's keys and store the result. Returns the channels' new count."""
    SCORES: gl.constexpr = product_layout(L.keys)
    OUTPUT: gl.constexpr = product_layout(L.head_dim)
    keys, values = inputs
    DTYPE: gl.constexpr = keys.buffers.dtype
    results, partials = outputs
    rows = _rows(chain, SCORES, L, QUERIES)
    valid = rows.has_head & (rows.query < span.count)
    if results.sinks is not None:
        sinks = gl.load(results.sinks[0] + rows.head, valid, 0.0)
    first, step = tile_starts(item, chain.place, L)
    sight = describe_sight(item, rows, span.first, valid, step, chain, options, L)

    softmax = start_softmax(L)
    acc = gl.full([64, L.head_dim], 0, gl.float32, OUTPUT)
    if first < item.end:
        scores = warpgroup_mma_wait(0, [_start_scores(words, keys, count, L)])
        release(keys, count)
        softmax, weights, decay = weigh(softmax, scores, first, sight, options.scaling, L)
        p = pack_operand(weights, DTYPE)
        # The tensor cores add one tile's values while the next one's weights are worked out.
        for start in range(first + step, item.end, step):
            started = _start_scores(words, keys, count + 1, L)
            adding = _start_values(acc, decay, p, values, count)
            scores = warpgroup_mma_wait(1, [started])
            release(keys, count + 1)
            softmax, weights, decay = weigh(softmax, scores, start, sight, options.scaling, L)
            receive(values, count)  # a loop, which stops ptxas lifting the wait above the softmax
            acc = warpgroup_mma_wait(0, [adding])
            release(values, count)
            p = pack_operand(weights, DTYPE)
            count += 1
        acc = warpgroup_mma_wait(0, [_start_values(acc, decay, p, values, count)])
        release(values, count)
        count += 1

    normaliser, lse = finish_softmax(softmax)
    lse *= LOG2_E
    query = span.first + rows.query
    if item.slot == NONE:
        if results.sinks is not None:
            share, lse = add_sink(lse, sinks)
            normaliser *= share
        token = item.first_token + query
        out = scale_rows(acc, normaliser)
        _store_heads(locate(results.out, 0, token, rows.head), valid, out)
        if results.lse is not None:
            gl.store(locate(results.lse, 0, token, rows.head), lse * LN_2, valid)
    else:
        index = (item.slot.to(gl.int64) * QUERIES + query) * L.num_heads + rows.head
        _store_heads(partials.out + index * L.v_tile, valid, scale_rows(acc, normaliser))
        gl.store(partials.lse + index, lse, valid)
    return count


@gluon.jit
def _start_scores(words: gl.tensor, keys: Channel, count: gl.tensor, L: gl.constexpr) -> gl.tensor:
    SCORES: gl.constexpr = product_layout(L.keys)
    q = unpack_operand(words, keys.buffers.dtype, SCORES)
    k = keys.buffers.index(receive(keys, count)).permute([1, 0])
    unused = gl.full([64, L.keys], 0, gl.float32, SCORES)
    return warpgroup_mma(q, k, unused, use_acc=False, is_async=True)


@gluon.jit
def _start_values(
    acc: gl.tensor, decay: gl.tensor, p: gl.tensor, values: Channel, count: gl.tensor
) -> gl.tensor:
    p = unpack_operand(p, values.buffers.dtype, product_layout(acc.shape[1]))
    acc = scale_rows_unless_ones(acc, decay)
    return warpgroup_mma(p, values.buffers.index(receive(values, count)), acc, is_async=True)


@gluon.jit
def _store_heads(heads: gl.tensor, valid: gl.tensor, tile: gl.tensor) -> None:
    ROWS: gl.constexpr = gl.SliceLayout(1, tile.type.layout)
    heads, valid = gl.convert_layout(heads, ROWS, True), gl.convert_layout(valid, ROWS, True)
    columns = gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))
    gl.store(heads[:, None] + columns[None, :], tile.to(heads.dtype.element_ty), valid[:, None])
