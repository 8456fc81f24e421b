"""From the products of a tile to its weights: scaling, ALiBi, masks and the online softmax."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from pagedkv.attention.kernels.head_tiles import Rows
from pagedkv.attention.kernels.hopper.softmax import Softmax, add_weights, split_columns
from pagedkv.attention.kernels.hopper.split.loader import PIECE, Chain
from pagedkv.attention.kernels.schedule import Item
from pagedkv.attention.kernels.softmax import LOG2_E, MINUS_INF, Scaling, to_base_2, visible_keys


class Options(NamedTuple):
    scaling: Scaling  # with a positive scale, and none of the cache's
    reach: gl.tensor | None


class Sight(NamedTuple):
    """Which of an item's keys the rows see."""

    positions: gl.tensor  # this and the next four are [64]
    slope: gl.tensor  # unused without ALiBi
    low: gl.tensor
    high: gl.tensor
    own_run: gl.tensor  # its first column
    all_from: gl.tensor  # every row sees the keys between these two
    all_up_to: gl.tensor
    step: gl.tensor  # keys in a tile, for each KV head
    end: gl.tensor


class Run(NamedTuple):
    """The columns of a tile that hold the keys of each row's own KV head."""

    first: gl.tensor
    length: gl.tensor
    gap_start: gl.tensor  # within the run, or past it
    gap: gl.tensor


@gluon.jit
def describe_sight(
    item: Item,
    rows: Rows,
    first_query: gl.tensor,
    valid: gl.tensor,
    step: gl.tensor,
    chain: Chain,
    options: Options,
    L: gl.constexpr,
) -> Sight:
    first_position, scaling = item.seq_len - item.num_queries, options.scaling
    positions = first_position + first_query + rows.query
    low, high = visible_keys(positions, item.seq_len, chain.window, options.reach)
    low, high = gl.maximum(low, item.start), gl.minimum(high, item.end)
    slope = positions
    if L.alibi:
        slopes = scaling.slopes + item.row.to(gl.int64) * scaling.slopes_stride + rows.head
        slope = gl.load(slopes, valid, 0.0).to(gl.float32) * LOG2_E
    own_run = (rows.head // L.group_size - chain.place.kv_head) * step
    all_from, all_up_to = item.start, gl.minimum(item.end, first_position + 1)
    if chain.window is not None:
        all_from = gl.maximum(all_from, item.seq_len - chain.window)
    return Sight(positions, slope, low, high, own_run, all_from, all_up_to, step, item.end)


@gluon.jit
def weigh(
    softmax: Softmax,
    scores: gl.tensor,
    start: gl.tensor,
    sight: Sight,
    scaling: Scaling,
    L: gl.constexpr,
) -> tuple[Softmax, gl.tensor, gl.tensor]:
    """Take in the tile at key `start`. Also returns its weights, and the older ones' decay."""
    run = Run(sight.own_run, sight.step, (sight.end & -PIECE) - start, -sight.end & (PIECE - 1))
    factor = scaling.scores * LOG2_E
    if scaling.soft_cap is not None:
        scores, factor = to_base_2(scores, scaling.scores, scaling.soft_cap), 1.0
    if L.alibi:
        penalties = sight.slope[:, None] * _apart(sight.positions - start, run, L)
        scores, factor = scores * factor - penalties, 1.0
    if (start < sight.all_from) | (start + sight.step > sight.all_up_to):
        scores = _mask(scores, sight.low - start, sight.high - start, run, L)
    else:
        scores = _mask_other_heads(scores, run, L)
    return add_weights(softmax, scores, factor, LAZY=True)


@gluon.jit
def _mask(
    scores: gl.tensor, low: gl.tensor, high: gl.tensor, run: Run, L: gl.constexpr
) -> gl.tensor:
    """Give -inf to all but the tile's keys from `low` up to `high`."""
    low, high = gl.maximum(low, 0), gl.minimum(high, run.length)
    low += gl.where(low < run.gap_start, 0, run.gap)
    high += gl.where(high <= run.gap_start, 0, run.gap)
    thread, rest = split_columns(L)
    zero = run.first[:, None] - thread
    scores = gl.where(
        (rest >= zero + low[:, None]) & (rest < zero + high[:, None]), scores, MINUS_INF
    )
    if (run.gap > 0) & (run.gap_start < run.length):
        gap_start = zero + run.gap_start
        scores = gl.where((rest >= gap_start) & (rest < gap_start + run.gap), MINUS_INF, scores)
    return scores


@gluon.jit
def _mask_other_heads(scores: gl.tensor, run: Run, L: gl.constexpr) -> gl.tensor:
    """A run is whole pieces, so this takes one comparison for each piece, not two for each key."""
    _, rest = split_columns(L)
    return gl.where((rest & -PIECE) & -run.length == run.first[:, None], scores, MINUS_INF)


@gluon.jit
def _apart(positions: gl.tensor, run: Run, L: gl.constexpr) -> gl.tensor:
    """How far each row's query, counted from the tile's first key, is from each column's key."""
    thread, rest = split_columns(L)
    zero = run.first[:, None] - thread
    before = (zero + positions[:, None]).to(gl.float32)
    column = gl.where(rest < zero + run.gap_start, before, before + run.gap)
    return gl.abs(column - rest.to(gl.float32))
