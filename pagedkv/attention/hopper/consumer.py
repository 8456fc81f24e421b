"""A warpgroup that attends for 64 rows of every work item.

Each step starts two products, the scores of one tile and the weighted values of the tile before,
and takes the softmax of the first while the second runs. Steps carry on from one item to the
next, and consumers start their products in turn, so the tensor cores have no cause to pause:

    tensor cores   | QK 0 | PV 0 | QK 1 | PV 1 | QK 0 | PV 0 |
    consumer 0            | softmax ...      |        | softmax ...
    consumer 1                          | softmax ...      |
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from pagedkv.attention.hopper.channel import Channel, receive, release
from pagedkv.attention.hopper.schedule import Work, key_tiles, receive_work
from pagedkv.attention.hopper.softmax import (
    Scoring,
    Softmax,
    finish_softmax,
    product_layout,
    scale_rows,
    start_softmax,
    update_softmax,
)

_FIRST_TURN = gl.constexpr(12)  # of 16 named barriers; Triton takes its own from 0 upwards


class Inputs(NamedTuple):
    works: Channel
    q: Channel
    k: Channel
    v: Channel


class Output(NamedTuple):
    """A tensor [batch, tokens, heads, ...] in global memory."""

    base: gl.tensor  # None if it is not wanted
    row_stride: gl.tensor
    token_stride: gl.tensor
    head_stride: gl.tensor


@gluon.jit
def consume(
    inputs: Inputs,
    out: Output,
    lse: Output,
    scoring: Scoring,
    INDEX: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    if CONFIG.consumers - 1 == INDEX:
        _pass_turn(INDEX, CONFIG)
    work = receive_work(inputs.works, 0)
    first, start = key_tiles(work, scoring.window, CONFIG)
    scores = _start_scores(_receive_queries(inputs.q, 0, INDEX, CONFIG), inputs.k, 0, CONFIG)
    scores = warpgroup_mma_wait(0, [scores])
    release(inputs.k, 0)
    softmax, weights, _ = update_softmax(
        start_softmax(CONFIG), scores, start, work, scoring, INDEX, CONFIG
    )
    p = _as_operand(weights, inputs.v)
    item = 0
    tile = 0  # the one whose weights are in p
    while work.num_queries > 0:
        acc = gl.full([64, CONFIG.v_head_dim], 0, gl.float32, product_layout(CONFIG.v_head_dim))
        q = _receive_queries(inputs.q, item, INDEX, CONFIG)
        if CONFIG.q_in_registers:
            q = q.load(gl.DotOperandLayout(0, product_layout(CONFIG.keys), 2))
            release(inputs.q, item * CONFIG.consumers + INDEX)
        while start > first:
            start -= CONFIG.keys
            softmax, p, acc, decay = _step(
                inputs, tile, q, p, acc, softmax, start, work, scoring, INDEX, CONFIG
            )
            acc = scale_rows(acc, decay)
            tile += 1
        if not CONFIG.q_in_registers:
            release(inputs.q, item * CONFIG.consumers + INDEX)

        # The step that ends this item starts the next.
        done, done_softmax = work, softmax
        item += 1
        work = receive_work(inputs.works, item)
        q = _receive_queries(inputs.q, item, INDEX, CONFIG)
        first, start = key_tiles(work, scoring.window, CONFIG)
        softmax, p, acc, decay = _step(
            inputs, tile, q, p, acc, start_softmax(CONFIG), start, work, scoring, INDEX, CONFIG
        )
        tile += 1
        _store(out, lse, acc, done_softmax, done, INDEX, CONFIG)


@gluon.jit
def _step(
    inputs: Inputs,
    tile: gl.tensor,
    q: gl.tensor,
    p: gl.tensor,
    acc: gl.tensor,
    softmax: Softmax,
    start: gl.tensor,
    work: Work,
    scoring: Scoring,
    INDEX: gl.constexpr,
    CONFIG: gl.constexpr,
) -> tuple[Softmax, gl.tensor, gl.tensor, gl.tensor]:
    """Add the values of `tile` to `acc`, and weigh the next tile, whose first key is `start`."""
    _await_turn(INDEX, CONFIG)
    scores = _start_scores(q, inputs.k, tile + 1, CONFIG)
    v = inputs.v.buffers.index(receive(inputs.v, tile))
    acc = warpgroup_mma(p, v, acc, is_async=True)
    _pass_turn(INDEX, CONFIG)

    scores = warpgroup_mma_wait(1, [scores])
    release(inputs.k, tile + 1)
    softmax, weights, decay = update_softmax(softmax, scores, start, work, scoring, INDEX, CONFIG)

    # This wait passes at once. But it is a loop, which ptxas cannot lift the next wait over, as it
    # otherwise does to before the softmax.
    if CONFIG.pin:
        receive(inputs.v, tile)
    acc = warpgroup_mma_wait(0, [acc])
    release(inputs.v, tile)
    return softmax, _as_operand(weights, inputs.v), acc, decay


@gluon.jit
def _receive_queries(
    queries: Channel, item: gl.tensor, INDEX: gl.constexpr, CONFIG: gl.constexpr
) -> gl.shared_memory_descriptor:
    return queries.buffers.index(receive(queries, item * CONFIG.consumers + INDEX))


@gluon.jit
def _start_scores(q: gl.tensor, keys: Channel, tile: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    k = keys.buffers.index(receive(keys, tile))
    unused = gl.full([64, CONFIG.keys], 0, gl.float32, product_layout(CONFIG.keys))
    return warpgroup_mma(q, k.permute([1, 0]), unused, use_acc=False, is_async=True)


@gluon.jit
def _as_operand(weights: gl.tensor, values: Channel) -> gl.tensor:
    layout: gl.constexpr = gl.DotOperandLayout(0, product_layout(values.buffers.shape[2]), 2)
    return gl.convert_layout(weights.to(values.buffers.dtype), layout, True)


@gluon.jit
def _await_turn(INDEX: gl.constexpr, CONFIG: gl.constexpr) -> None:
    if CONFIG.ping_pong:
        barrier = gl.to_tensor(_FIRST_TURN + INDEX)
        gl.inline_asm_elementwise("bar.sync $1, 256;", "=r,n", [barrier], gl.int32, False, 1)


@gluon.jit
def _pass_turn(INDEX: gl.constexpr, CONFIG: gl.constexpr) -> None:
    if CONFIG.ping_pong:
        barrier = gl.to_tensor(_FIRST_TURN + (INDEX + 1) % CONFIG.consumers)
        gl.inline_asm_elementwise("bar.arrive $1, 256;", "=r,n", [barrier], gl.int32, False, 1)


@gluon.jit
def _store(
    out: Output,
    lse: Output,
    acc: gl.tensor,
    softmax: Softmax,
    work: Work,
    INDEX: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    normaliser, log_sum = finish_softmax(softmax)
    if lse.base is not None:
        by_row: gl.constexpr = log_sum.type.layout
        pointers, ours = _row_pointers(lse, work, by_row, INDEX, CONFIG)
        gl.store(pointers, log_sum, ours)

    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    result = gl.convert_layout(scale_rows(acc, normaliser).to(out.base.dtype.element_ty), layout)
    pointers, ours = _row_pointers(out, work, gl.SliceLayout(1, layout), INDEX, CONFIG)
    columns = gl.arange(0, CONFIG.v_head_dim, gl.SliceLayout(0, layout))[None, :]
    gl.store(pointers[:, None] + columns, result, ours[:, None] & (columns < CONFIG.out_dim))


@gluon.jit
def _row_pointers(
    output: Output, work: Work, LAYOUT: gl.constexpr, INDEX: gl.constexpr, CONFIG: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Where each of this consumer's rows goes, and whether its query belongs to the item."""
    rows = 64 * INDEX + gl.arange(0, 64, LAYOUT)
    query = rows // CONFIG.pack
    pointers = (
        output.base
        + work.row.to(gl.int64) * output.row_stride
        + (work.token + query).to(gl.int64) * output.token_stride
        + (work.head + rows % CONFIG.pack).to(gl.int64) * output.head_stride
    )
    return pointers, query < work.num_queries
