"""Quantise each token by itself, and multiply by fp8 weights."""

import triton
import triton.language as tl

from pagedkv.engine.layers.kernels.rowwise import add_and_normalise, silu
from pagedkv.engine.layers.kernels.scaled import rows_times_tokens, rows_times_vector
from pagedkv.engine.layers.kernels.skinny import (
    gate_pairs,
    gate_runs,
    prefetch,
    store_transposed,
    weight_rows,
)
from pagedkv.engine.quantization import scales
from pagedkv.gpu.pdl import release_successor, wait_for_predecessor

LARGEST = tl.constexpr(scales.LARGEST)
MIN_SCALE = tl.constexpr(scales.MIN_SCALE)


@triton.jit
def store_quantised(
    out_ptr: tl.tensor, scale_ptr: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """This program's token, and its scale."""
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, values.shape[0])
    inside = columns < WIDTH
    scale = tl.maximum(tl.max(tl.where(inside, tl.abs(values), 0.0)) / LARGEST, MIN_SCALE)
    tl.store(scale_ptr + token, scale)
    # Eight neighbours to a thread, as they were loaded, so that none passes through shared memory.
    ptrs = tl.max_contiguous(out_ptr + token * WIDTH + columns, 8)
    tl.store(ptrs, values * (1 / scale), inside)


@triton.jit
def quantise_kernel(
    x_ptr: tl.tensor,  # if gated, each token has WIDTH gates and then their values
    out_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program for each token."""
    release_successor(PDL)
    columns = tl.arange(0, BLOCK)
    ptrs = x_ptr + tl.program_id(0).to(tl.int64) * (2 * WIDTH if GATED else WIDTH) + columns

    wait_for_predecessor(PDL)
    values = tl.load(ptrs, columns < WIDTH, other=0.0).to(tl.float32)
    if GATED:
        values = silu(values) * tl.load(ptrs + WIDTH, columns < WIDTH, other=0.0).to(tl.float32)
    store_quantised(out_ptr, scale_ptr, values, WIDTH)


@triton.jit
def norm_and_quantise_kernel(
    update_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    sum_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    eps: float,
    out_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    NUM_PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program for each token."""
    release_successor(PDL)
    normed = add_and_normalise(
        update_ptr, residual_ptr, norm_ptr, sum_ptr, eps, NUM_PARTS, WIDTH, BLOCK, PDL
    )
    store_quantised(out_ptr, scale_ptr, normed, WIDTH)


@triton.jit
def fp8_matvec_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    sum_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    eps: float,
    N: tl.constexpr,
    K: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    SCALE_BLOCKS: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One token, and a program for each block of rows."""
    release_successor(PDL)
    rows = weight_rows(tl.program_id(0), N, BLOCK_N, GATED, 1)
    out = rows_times_vector(
        weight_ptr,
        scale_ptr,
        rows,
        x_ptr,
        residual_ptr,
        sum_ptr,
        norm_ptr,
        eps,
        K,
        SCALE_ROWS,
        SCALE_BLOCKS,
        BLOCK_K,
        PDL,
    )
    if bias_ptr is not None:
        out += tl.load(bias_ptr + rows).to(tl.float32)
    if GATED:
        out = gate_pairs(out)
    outputs = tl.program_id(0) * out.shape[0] + tl.arange(0, out.shape[0])
    tl.store(out_ptr + outputs, out, outputs < N)


@triton.jit(do_not_specialize=["num_tokens"])
def fp8_matmul_kernel(
    x_ptr: tl.tensor,
    x_scale_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,  # [parts, num_tokens, N]
    num_tokens: tl.tensor,
    N: tl.constexpr,
    SPAN: tl.constexpr,  # the columns of one part
    K: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    SCALE_BLOCKS: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program for each block of tokens, block of rows, and part of the sum over columns."""
    first_token, part = tl.program_id(0).to(tl.int64) * BLOCK_M, tl.program_id(2)
    tokens = first_token + tl.arange(0, BLOCK_M)
    rows = weight_rows(tl.program_id(1), N, BLOCK_N, GATED, 8)
    if not GATED:  # the order that was measured to be best for the 16-bit kernels
        release_successor(PDL)
        if PDL and first_token == 0:
            prefetch(weight_ptr + rows * K + part * SPAN, SPAN)

    wait_for_predecessor(PDL)
    out = rows_times_tokens(
        weight_ptr,
        scale_ptr,
        rows,
        x_ptr,
        x_scale_ptr,
        tokens,
        tokens < num_tokens,
        part * SPAN,
        SPAN,
        K,
        SCALE_ROWS,
        SCALE_BLOCKS,
        BLOCK_K,
        None,
    )
    if bias_ptr is not None:
        out += tl.where(part == 0, tl.load(bias_ptr + rows).to(tl.float32), 0.0)[:, None]
    if GATED:
        release_successor(PDL)
        out = gate_runs(out)
    store_transposed(out_ptr + part * num_tokens * N, out, first_token, num_tokens, N)
