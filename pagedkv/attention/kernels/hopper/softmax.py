"""The online softmax over one consumer's 64 rows of scores, in base 2."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from pagedkv.attention.kernels.hopper.plan import Work
from pagedkv.attention.kernels.softmax import LN_2, LOG2_E, LOWEST, MINUS_INF

# A row's running maximum may lag by this much, in base 2. Weights then reach 16, which costs no
# precision, and most tiles leave the output as it is.
_MAX_LAG = gl.constexpr(4)
_ROUND_TO_BF16 = gl.constexpr("cvt.rn.bf16x2.f32 $0, $2, $1;")
_ROUND_TO_FP16 = gl.constexpr("cvt.rn.f16x2.f32 $0, $2, $1;")


class Scoring(NamedTuple):
    """How products become logits, and which of them count."""

    scale: gl.tensor  # positive
    soft_cap: gl.tensor | None
    window: gl.tensor | None
    slopes: gl.tensor | None  # ALiBi's: [batch, heads]
    slopes_stride: gl.tensor
    reach: gl.tensor  # from a query's position to its horizon


class Softmax(NamedTuple):
    maximum: gl.tensor  # [64]
    sums: gl.tensor  # [64, 4]: the four threads that share a row add up only at the end


@gluon.constexpr_function
def product_layout(columns: int) -> gl.NVMMADistributedLayout:
    """How a warpgroup holds a product of 64 rows."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def _sums_layout() -> gl.DistributedLinearLayout:
    lanes = [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout([[8, 0]], lanes, [[16, 0], [32, 0]], [], [64, 4])


@gluon.jit
def start_softmax(CONFIG: gl.constexpr) -> Softmax:
    rows: gl.constexpr = gl.SliceLayout(1, product_layout(CONFIG.keys))
    maximum = gl.full([64], LOWEST, gl.float32, rows)
    return Softmax(maximum, gl.zeros([64, 4], gl.float32, _sums_layout()))


@gluon.jit
def update_softmax(
    softmax: Softmax,
    scores: gl.tensor,
    start: gl.tensor,
    work: Work,
    scoring: Scoring,
    INDEX: gl.constexpr,
    CONFIG: gl.constexpr,
) -> tuple[Softmax, gl.tensor, gl.tensor]:
    """Take in the tile at key `start`. Also returns its weights, and the older ones' decay."""
    if scoring.soft_cap is None:
        factor = scoring.scale * LOG2_E
    else:
        scores = _tanh(scores * (scoring.scale / scoring.soft_cap))
        factor = scoring.soft_cap * LOG2_E
    if scoring.slopes is not None:
        scores = _add_alibi(scores * factor, start, work, scoring, INDEX, CONFIG)
        factor = 1.0
    if _needs_mask(start, work, scoring.window, CONFIG):
        scores = _mask(scores, start, work, scoring.window, INDEX, CONFIG)
    return add_weights(softmax, scores, factor, CONFIG.rescales_lazily, CONFIG.invariant)


@gluon.jit
def add_weights(
    softmax: Softmax,
    scores: gl.tensor,
    factor: gl.tensor,
    LAZY: gl.constexpr,
    FUSES: gl.constexpr = False,  # by hand, in a kernel whose compiler is not allowed to
) -> tuple[Softmax, gl.tensor, gl.tensor]:
    """For masked scores, which a positive `factor` turns into logits in base 2."""
    maximum = gl.maximum(softmax.maximum, gl.max(scores, 1) * factor)
    if LAZY:
        maximum = gl.where(maximum > softmax.maximum + _MAX_LAG, maximum, softmax.maximum)
    decay = gl.exp2(softmax.maximum - maximum)
    if FUSES:
        factors = gl.full(scores.shape, factor, gl.float32, scores.type.layout)
        weights = gl.exp2(gl.fma(scores, factors, gl.broadcast(-maximum[:, None], scores)[0]))
    else:
        weights = gl.exp2(scores * factor - maximum[:, None])
    sums = scale_rows(softmax.sums, decay) + _sum_in_threads(weights)
    return Softmax(maximum, sums), weights, decay


@gluon.jit
def finish_softmax(softmax: Softmax) -> tuple[gl.tensor, gl.tensor]:
    """What to multiply each row of the output by, and the natural log-sum-exp."""
    total = gl.convert_layout(gl.sum(softmax.sums, 1), softmax.maximum.type.layout, True)
    return gl.where(total == 0, 0.0, 1.0 / total), (softmax.maximum + gl.log2(total)) * LN_2


@gluon.jit
def pack_operand(weights: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Round to 16 bits, two in an int32.

    Carried through the loop as single 16-bit values, they would be packed anew in each step.
    """
    even, odd = gl.split(weights.reshape([64, weights.shape[1] // 2, 2]))
    ROUND: gl.constexpr = _ROUND_TO_BF16 if DTYPE.is_bf16() else _ROUND_TO_FP16
    return gl.inline_asm_elementwise(ROUND, "=r,f,f", [even, odd], gl.int32, True, 1)


@gluon.jit
def unpack_operand(pairs: gl.tensor, DTYPE: gl.constexpr, PRODUCT: gl.constexpr) -> gl.tensor:
    """Two 16-bit values in each int32 as a product's left operand, which takes no instruction."""
    halves = gl.join(pairs.to(gl.int16), (pairs >> 16).to(gl.int16))
    values = halves.reshape([64, 2 * pairs.shape[1]]).to(DTYPE, bitcast=True)
    return gl.convert_layout(values, gl.DotOperandLayout(0, PRODUCT, 2), True)


@gluon.jit
def scale_rows(tile: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return tile * gl.convert_layout(factors, gl.SliceLayout(1, tile.type.layout), True)[:, None]


@gluon.jit
def scale_rows_unless_ones(tile: gl.tensor, factors: gl.tensor) -> gl.tensor:
    """`scale_rows`, which a warp skips if all its factors are 1. Gluon has no branch for a warp."""
    COUNT: gl.constexpr = tile.shape[1] // 2  # of the tile's values, in one thread
    factors = gl.convert_layout(factors, gl.SliceLayout(1, tile.type.layout), True)[:, None]
    return gl.inline_asm_elementwise(
        _skippable_products(COUNT), _in_place(COUNT), [tile, factors], gl.float32, True, COUNT
    )


@gluon.constexpr_function
def _skippable_products(count: int) -> str:
    """A thread holds two rows, which take turns after every second register."""
    factors = 2 * count  # the operands are results, values and factors
    products = "".join(f"mul.f32 ${i}, ${i}, ${factors + i};" for i in range(count))
    return f"""{{
        .reg .pred needed;
        setp.neu.f32 needed, ${factors}, 0f3F800000;
        setp.neu.or.f32 needed, ${factors + 2}, 0f3F800000, needed;
        vote.sync.any.pred needed, needed, 0xffffffff;
        @!needed bra.uni done;
        {products}
        done:
    }}"""


@gluon.constexpr_function
def _in_place(count: int) -> str:
    """Constraints that give each result the register of its first operand."""
    return ",".join(["=f"] * count + [str(i) for i in range(count)] + ["f"] * count)


@gluon.jit
def _sum_in_threads(weights: gl.tensor) -> gl.tensor:
    """Of every eight columns, each of a row's four threads holds two."""
    by_thread = weights.reshape([64, weights.shape[1] // 8, 4, 2])
    return gl.convert_layout(gl.sum(gl.sum(by_thread, 1), 2), _sums_layout(), True)


@gluon.jit
def _tanh(x: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


@gluon.jit
def _add_alibi(
    logits: gl.tensor,
    start: gl.tensor,
    work: Work,
    scoring: Scoring,
    INDEX: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tensor:
    layout: gl.constexpr = logits.type.layout
    rows = INDEX * CONFIG.row_step + gl.arange(0, 64, gl.SliceLayout(1, layout))
    slopes = scoring.slopes + work.row.to(gl.int64) * scoring.slopes_stride + work.head
    slope = gl.load(slopes + rows % CONFIG.pack).to(gl.float32)[:, None] * LOG2_E
    position = (work.horizon - scoring.reach - start + rows // CONFIG.pack)[:, None]
    gap_start, gap = _find_gap(start, work, CONFIG)
    thread, rest = split_columns(CONFIG)
    before, after = (position - thread).to(gl.float32), (position + gap - thread).to(gl.float32)
    apart = gl.where(rest < gap_start - thread, before, after) - rest.to(gl.float32)
    return logits - slope * gl.abs(apart)


@gluon.jit
def _find_gap(start: gl.tensor, work: Work, CONFIG: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The column at which the loaders' gap begins, perhaps past this tile; and its width."""
    WIDEST: gl.constexpr = 0 if CONFIG.invariant else CONFIG.piece - 1
    return (work.key_stop & -CONFIG.piece) - start, -work.key_stop & WIDEST


@gluon.jit
def split_columns(CONFIG: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Of a column's index, two bits tell the thread, and the rest is a constant in each register.

    Working on the rest alone saves a register per column.
    """
    columns = gl.arange(0, CONFIG.keys, gl.SliceLayout(0, product_layout(CONFIG.keys)))[None, :]
    return columns & 6, columns & ~6


@gluon.jit
def _needs_mask(
    start: gl.tensor, work: Work, window: gl.tensor | None, CONFIG: gl.constexpr
) -> gl.tensor:
    needed = start + CONFIG.keys > gl.minimum(work.horizon + 1, work.key_stop)
    if window is not None:
        needed |= start < work.horizon + work.num_queries - window
    return needed


@gluon.jit
def _mask(
    scores: gl.tensor,
    start: gl.tensor,
    work: Work,
    window: gl.tensor | None,
    INDEX: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tensor:
    """Give -inf to keys that a query does not see, and to the gap that the loaders leave."""
    layout: gl.constexpr = scores.type.layout
    rows = INDEX * CONFIG.row_step + gl.arange(0, 64, gl.SliceLayout(1, layout))
    horizon = (work.horizon + rows // CONFIG.pack)[:, None]
    gap_start, gap = _find_gap(start, work, CONFIG)
    thread, rest = split_columns(CONFIG)

    last = gl.minimum(horizon, work.key_stop - 1) - start
    last += gl.where(last < gap_start, 0, gap)
    scores = gl.where(rest <= last - thread, scores, MINUS_INF)
    if window is not None:
        first = horizon + 1 - window - start
        first += gl.where(first < gap_start, 0, gap)
        scores = gl.where(rest >= first - thread, scores, MINUS_INF)
    if gap > 0:
        in_gap = (rest >= gap_start - thread) & (rest < gap_start + gap - thread)
        scores = gl.where(in_gap, MINUS_INF, scores)
    return scores
