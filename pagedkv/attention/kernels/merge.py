"""Merging partial results: an online softmax in which each part is a key, and its base-2
log-sum-exp the score."""

import triton
import triton.language as tl

from pagedkv.attention.kernels.softmax import LOWEST, State, normalise


@triton.jit
def no_parts(ROWS: tl.constexpr, DIMS: tl.constexpr) -> State:
    return State(
        tl.zeros([ROWS, DIMS], tl.float32),
        tl.full([ROWS], LOWEST, tl.float32),
        tl.zeros([ROWS], tl.float32),
    )


@triton.jit
def add_parts(state: State, outs: tl.tensor, lses: tl.tensor) -> State:
    """`outs` is [parts, ..., dims], and `lses` is [parts, ...]."""
    largest = tl.maximum(state.largest, tl.max(lses, 0))
    weights, decay = tl.exp2(lses - tl.expand_dims(largest, 0)), tl.exp2(state.largest - largest)
    acc = state.acc * tl.expand_dims(decay, -1) + tl.sum(tl.expand_dims(weights, -1) * outs, 0)
    return State(acc, largest, state.total * decay + tl.sum(weights, 0))


@triton.jit
def add_part(state: State, out: tl.tensor, lse: tl.tensor) -> State:
    """`add_parts` for one part, which then needs no reduction over an axis."""
    largest = tl.maximum(state.largest, lse)
    weight, decay = tl.exp2(lse - largest), tl.exp2(state.largest - largest)
    acc = state.acc * decay[:, None] + weight[:, None] * out
    return State(acc, largest, state.total * decay + weight)


@triton.jit
def finish(state: State) -> tuple[tl.tensor, tl.tensor]:
    """The output, and its base-2 log-sum-exp."""
    factor, lse = normalise(state.largest, state.total)
    return state.acc * tl.expand_dims(factor, -1), lse
