"""Residual add with RMSNorm, and SiLU with multiply, over contiguous rows."""

import triton
import triton.language as tl

from pagedkv.gpu.pdl import release_successor, wait_for_predecessor


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def add_and_normalise(
    update_ptr: tl.tensor,  # [NUM_PARTS, tokens, WIDTH]
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    sum_ptr: tl.tensor,
    eps: float,
    NUM_PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> tl.tensor:
    """Store the sum of this program's token, and return it normalised."""
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    weight = tl.load(weight_ptr + columns, inside)

    wait_for_predecessor(PDL)
    total = tl.load(residual_ptr + offsets, inside, other=0.0).to(tl.float32)
    for part in tl.static_range(NUM_PARTS):
        part_ptr = update_ptr + part * tl.num_programs(0).to(tl.int64) * WIDTH
        total += tl.load(part_ptr + offsets, inside, other=0.0).to(tl.float32)
    tl.store(sum_ptr + offsets, total, inside)
    inverse_rms = tl.rsqrt(tl.sum(total * total) / WIDTH + eps)
    return total * inverse_rms * weight.to(tl.float32)


@triton.jit
def add_rms_norm_kernel(
    update_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    sum_ptr: tl.tensor,
    eps: float,
    NUM_PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program for each token."""
    release_successor(PDL)
    normed = add_and_normalise(
        update_ptr, residual_ptr, weight_ptr, sum_ptr, eps, NUM_PARTS, WIDTH, BLOCK, PDL
    )
    columns = tl.arange(0, BLOCK)
    tl.store(out_ptr + (tl.program_id(0).to(tl.int64) * WIDTH + columns), normed, columns < WIDTH)


@triton.jit
def silu_multiply_kernel(
    gate_up_ptr: tl.tensor,
    out_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program for each block of each token's `WIDTH` outputs."""
    release_successor(PDL)
    NUM_BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // NUM_BLOCKS).to(tl.int64)
    columns = tl.program_id(0) % NUM_BLOCKS * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate_ptrs = gate_up_ptr + token * 2 * WIDTH + columns

    wait_for_predecessor(PDL)
    gate = tl.load(gate_ptrs, inside).to(tl.float32)
    up = tl.load(gate_ptrs + WIDTH, inside).to(tl.float32)
    tl.store(out_ptr + token * WIDTH + columns, silu(gate) * up, inside)
