"""The sums of products over some rows of a `Matrix`, for fp8 projections and for experts.

A weight is [rows, K]. If it has scales, each serves SCALE_ROWS rows, and all their columns or one
of SCALE_BLOCKS blocks. Sums are float32, and scales are applied to them and not to the weights.
"""

import triton
import triton.language as tl

from pagedkv.engine.layers import values
from pagedkv.gpu.pdl import wait_for_predecessor

SCALE_BLOCK = tl.constexpr(values.SCALE_BLOCK)
RUN = tl.constexpr(8)  # neighbouring columns that one thread holds: 16 bytes of the inputs


@triton.jit
def rows_times_vector(
    weight_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    rows: tl.tensor,
    x_ptr: tl.tensor,  # one pointer, or one for each row [rows, 1]
    residual_ptr: tl.tensor,  # added to x if given, and the first program stores the sum
    sum_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    eps: float,
    K: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    SCALE_BLOCKS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WAITS: tl.constexpr,  # for the predecessor, once the first weights are on their way
) -> tl.tensor:
    """[rows]. If there is a norm, every program normalises the vector for itself."""
    NUM_ROWS: tl.constexpr = rows.shape[0]
    columns = tl.arange(0, BLOCK_K)[None, :]
    runs = RUN * tl.arange(0, BLOCK_K // RUN)[None, :]
    row_scales = rows // SCALE_ROWS * SCALE_BLOCKS
    if scale_ptr is not None and SCALE_BLOCKS == 1:
        scales = tl.load(scale_ptr + row_scales)

    sums = tl.zeros((NUM_ROWS, BLOCK_K // RUN), tl.float32)
    squares = tl.zeros((1, BLOCK_K), tl.float32)
    for start in tl.static_range(0, K, BLOCK_K):
        offsets = start + columns
        inside = offsets < K
        # Wider loads would give a thread other columns of the weights than it has of x.
        ptrs = tl.max_contiguous(weight_ptr + rows[:, None] * K + offsets, (1, RUN))
        weights = tl.load(ptrs, inside, other=0.0, eviction_policy="evict_first")
        if SCALE_BLOCKS > 1:
            blocks = tl.minimum((start + runs) // SCALE_BLOCK, SCALE_BLOCKS - 1)
            # Loaded as one line, each scale lands in the thread that needs it.
            line = (row_scales[:, None] + blocks).reshape(NUM_ROWS * BLOCK_K // RUN)
            scales = tl.load(scale_ptr + line).reshape(NUM_ROWS, BLOCK_K // RUN)
        if norm_ptr is not None:
            norm = tl.load(norm_ptr + offsets, inside, other=0.0)
        if start == 0:
            wait_for_predecessor(WAITS)
        x = tl.load(x_ptr + offsets, inside, other=0.0).to(tl.float32)
        if residual_ptr is not None:
            x += tl.load(residual_ptr + offsets, inside, other=0.0).to(tl.float32)
            tl.store(sum_ptr + offsets, x, offsets < tl.where(tl.program_id(0) == 0, K, 0))
        if norm_ptr is not None:
            squares += x * x
            x *= norm.to(tl.float32)
        terms = tl.sum((weights.to(tl.float32) * x).reshape(NUM_ROWS, BLOCK_K // RUN, RUN), axis=2)
        if SCALE_BLOCKS > 1:
            terms *= scales
        sums += terms

    out = tl.sum(sums, axis=1)
    if scale_ptr is not None and SCALE_BLOCKS == 1:
        out *= scales
    if norm_ptr is not None:
        out *= tl.rsqrt(tl.sum(squares) / K + eps)
    return out


@triton.jit
def rows_times_tokens(
    weight_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    rows: tl.tensor,
    x_ptr: tl.tensor,  # [tokens, K]
    x_scale_ptr: tl.tensor,  # one for each token, if x is fp8
    tokens: tl.tensor,
    is_token: tl.tensor,
    first_column: tl.tensor,
    SPAN: tl.constexpr,  # K, or a multiple of BLOCK_K
    K: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    SCALE_BLOCKS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,  # `None`, or that of a transposed weight, whose row stride is 1
) -> tl.tensor:
    """[rows, tokens], over SPAN columns. Weights that are narrower than x are widened."""
    tl.static_assert(SCALE_BLOCKS == 1 or BLOCK_K <= SCALE_BLOCK)
    columns = first_column + tl.arange(0, BLOCK_K)
    STEP: tl.constexpr = 1 if COLUMN_STRIDE is None else COLUMN_STRIDE
    weight_ptrs = weight_ptr + rows[:, None] * (K if COLUMN_STRIDE is None else 1)
    weight_ptrs += columns[None, :] * STEP
    x_ptrs = x_ptr + tokens[None, :].to(tl.int64) * K + columns[:, None]
    row_scales = rows // SCALE_ROWS * SCALE_BLOCKS

    WIDENS: tl.constexpr = weight_ptr.dtype != x_ptr.dtype
    # The weights are on the left, where tensor cores want 64 rows, but for two cases. Beside 16
    # tokens, weights that are widened reach the registers in wide loads only from the right. And a
    # thread has few rows of the left side, so 128 tokens there need few registers for their scales.
    FLIPS: tl.constexpr = (
        tokens.shape[0] == 16 if WIDENS else tokens.shape[0] == 128 and SCALE_BLOCKS == 1
    )
    out = tl.zeros((rows.shape[0], tokens.shape[0]), tl.float32)
    if FLIPS:
        out = out.T
    for start in range(0, SPAN, BLOCK_K):
        if SPAN % BLOCK_K == 0:
            weights = tl.load(weight_ptrs + start * STEP)
            x = tl.load(x_ptrs + start, is_token[None, :], other=0.0)
        else:
            inside = start + columns < K
            weights = tl.load(weight_ptrs + start * STEP, inside[None, :], other=0.0)
            x = tl.load(x_ptrs + start, inside[:, None] & is_token[None, :], other=0.0)
        if FLIPS:
            left, right = x.T, widen(weights.T, x.dtype)
        else:
            left, right = widen(weights, x.dtype), x
        if SCALE_BLOCKS > 1:
            scales = tl.load(scale_ptr + row_scales + (first_column + start) // SCALE_BLOCK)
            out += tl.dot(left, right) * scales.expand_dims(0 if FLIPS else 1)
        else:
            out = tl.dot(left, right, out, input_precision="ieee")

    if FLIPS:
        out = out.T
    if scale_ptr is not None and SCALE_BLOCKS == 1:
        out *= tl.load(scale_ptr + row_scales)[:, None]
    if x_scale_ptr is not None:
        out *= tl.load(x_scale_ptr + tokens, is_token, other=0.0)[None, :]
    return out


@triton.jit
def widen(weights: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Exact. Straight from fp8 to bfloat16 would take a slow instruction for each value."""
    if weights.dtype != dtype:
        weights = weights.to(tl.float16)
        if dtype != tl.float16:
            weights = weights.to(tl.float32).to(dtype)
    return weights
