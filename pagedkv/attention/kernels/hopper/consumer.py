"""A warpgroup that attends for 64 rows of every work item.

Each step starts two products, the scores of one tile and the weighted values of the tile before,
and takes the softmax of the first while the second runs. Steps carry on from one item to the
next, and the two consumers fall into turns, so the tensor cores have no cause to pause:

    tensor cores   | QK 0 | PV 0 | QK 1 | PV 1 | QK 0 | PV 0 |
    consumer 0            |     softmax      |        |     softmax
    consumer 1                          |     softmax      |
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from pagedkv.attention.kernels.hopper.channel import Channel, receive, receive_work, release
from pagedkv.attention.kernels.hopper.plan import Work, key_tiles
from pagedkv.attention.kernels.hopper.results import Results, count_sinks, locate
from pagedkv.attention.kernels.hopper.softmax import (
    Scoring,
    Softmax,
    finish_softmax,
    pack_operand,
    product_layout,
    scale_rows,
    scale_rows_unless_ones,
    start_softmax,
    unpack_operand,
    update_softmax,
)


class Inputs(NamedTuple):
    works: Channel
    q: Channel
    k: Channel
    v: Channel


@gluon.jit
def consume(
    inputs: Inputs, results: Results, scoring: Scoring, INDEX: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    work = receive_work(inputs.works, 0)
    q = _receive_queries(inputs.q, 0, INDEX * CONFIG.row_step)
    first, start = key_tiles(work, CONFIG)
    scores = warpgroup_mma_wait(0, [_start_scores(q, inputs.k, 0, CONFIG)])
    release(inputs.k, 0)
    softmax, weights, decay = update_softmax(
        start_softmax(CONFIG), scores, start, work, scoring, INDEX, CONFIG
    )
    p = pack_operand(weights, q.dtype)
    item = 0
    tile = 0  # the one whose weights are in p
    while work.num_queries > 0:
        acc = gl.full([64, CONFIG.columns], 0, gl.float32, product_layout(CONFIG.columns))
        while start > first:
            start -= CONFIG.keys
            softmax, p, acc, decay = _step(
                inputs, tile, q, p, acc, decay, softmax, start, work, scoring, INDEX, CONFIG
            )
            if not CONFIG.rescales_lazily:
                acc = scale_rows(acc, decay)
            tile += 1
        release(inputs.q, item)

        # The step that ends this item starts the next.
        done, done_softmax = work, softmax
        item += 1
        work = receive_work(inputs.works, item)
        q = _receive_queries(inputs.q, item, INDEX * CONFIG.row_step)
        first, start = key_tiles(work, CONFIG)
        softmax = start_softmax(CONFIG)
        softmax, p, acc, decay = _step(
            inputs, tile, q, p, acc, decay, softmax, start, work, scoring, INDEX, CONFIG
        )
        tile += 1
        _finish(results, acc, done_softmax, done, INDEX, CONFIG)


@gluon.jit
def _step(
    inputs: Inputs,
    tile: gl.tensor,
    q: gl.shared_memory_descriptor,
    p: gl.tensor,
    acc: gl.tensor,
    decay: gl.tensor,
    softmax: Softmax,
    start: gl.tensor,
    work: Work,
    scoring: Scoring,
    INDEX: gl.constexpr,
    CONFIG: gl.constexpr,
) -> tuple[Softmax, gl.tensor, gl.tensor, gl.tensor]:
    """Add the values of `tile` to `acc`, and weigh the next tile, whose first key is `start`."""
    p = unpack_operand(p, q.dtype, product_layout(CONFIG.columns))
    scores = _start_scores(q, inputs.k, tile + 1, CONFIG)
    if CONFIG.rescales_lazily:
        acc = scale_rows_unless_ones(acc, decay)
    v = inputs.v.buffers.index(receive(inputs.v, tile))
    if CONFIG.column_step:
        v = v.slice(INDEX * CONFIG.column_step, CONFIG.columns, dim=1)
    acc = warpgroup_mma(p, v, acc, is_async=True)

    scores = warpgroup_mma_wait(1, [scores])
    release(inputs.k, tile + 1)
    softmax, weights, decay = update_softmax(softmax, scores, start, work, scoring, INDEX, CONFIG)

    if CONFIG.columns > 64:  # a narrower product ends too soon to gain from this
        # Passes at once, but is a loop, which stops ptxas lifting the next wait above the softmax.
        receive(inputs.v, tile)
    acc = warpgroup_mma_wait(0, [acc])
    release(inputs.v, tile)
    return softmax, pack_operand(weights, q.dtype), acc, decay


@gluon.jit
def _receive_queries(
    queries: Channel, item: gl.tensor, FIRST_ROW: gl.constexpr
) -> gl.shared_memory_descriptor:
    return queries.buffers.index(receive(queries, item)).slice(FIRST_ROW, 64)


@gluon.jit
def _start_scores(
    q: gl.shared_memory_descriptor, keys: Channel, tile: gl.tensor, CONFIG: gl.constexpr
) -> gl.tensor:
    k = keys.buffers.index(receive(keys, tile))
    unused = gl.full([64, CONFIG.keys], 0, gl.float32, product_layout(CONFIG.keys))
    return warpgroup_mma(q, k.permute([1, 0]), unused, use_acc=False, is_async=True)


@gluon.jit
def _finish(
    results: Results,
    acc: gl.tensor,
    softmax: Softmax,
    work: Work,
    INDEX: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    normaliser, lse = finish_softmax(softmax)
    if results.sinks is not None:
        rows = INDEX * CONFIG.row_step + gl.arange(0, 64, lse.type.layout)
        share, with_sink = count_sinks(results.sinks, lse, work, rows, CONFIG)
        if work.slot < 0:
            normaliser, lse = normaliser * share, with_sink
    out = scale_rows(acc, normaliser)
    if work.slot < 0:
        _store(results, out, lse, work, INDEX, CONFIG)
    else:
        _store_part(results, out, lse, work.slot, INDEX, CONFIG)


@gluon.jit
def _store(
    results: Results,
    out: gl.tensor,
    lse: gl.tensor,
    work: Work,
    INDEX: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    num_rows = work.num_queries * CONFIG.pack  # later ones belong to another row of the batch
    if results.lse.base is not None:
        rows = INDEX * CONFIG.row_step + gl.arange(0, 64, lse.type.layout)
        gl.store(locate(results.lse, work, rows, CONFIG), lse, rows < num_rows)

    vectors: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    out = gl.convert_layout(out.to(results.out.base.dtype.element_ty), vectors)
    rows = INDEX * CONFIG.row_step + gl.arange(0, 64, gl.SliceLayout(1, vectors))[:, None]
    columns = gl.arange(0, CONFIG.columns, gl.SliceLayout(0, vectors))[None, :]
    columns += INDEX * CONFIG.column_step
    ours = (rows < num_rows) & (columns < CONFIG.out_dim)
    gl.store(locate(results.out, work, rows, CONFIG) + columns, out, ours)


@gluon.jit
def _store_part(
    results: Results,
    out: gl.tensor,
    lse: gl.tensor,
    slot: gl.tensor,
    INDEX: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    first_cell = slot * CONFIG.rows + INDEX * CONFIG.row_step
    gl.store(results.part_lses + first_cell + gl.arange(0, 64, lse.type.layout), lse)
    cells = first_cell + gl.arange(0, 64, gl.SliceLayout(1, out.type.layout))[:, None]
    columns = gl.arange(0, out.shape[1], gl.SliceLayout(0, out.type.layout))[None, :]
    columns += INDEX * CONFIG.column_step
    gl.store(results.part_outs + cells * CONFIG.v_head_dim + columns, out)
