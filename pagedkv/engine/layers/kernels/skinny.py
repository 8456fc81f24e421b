"""Matrix products for few tokens, whose time goes to reading the weights.

The weights are [N, K], or [2 N, K] if gated: N rows of gates, then N rows of values. Products
are computed transposed, since tensor cores want 64 rows on the left but take few on the right.
"""

import triton
import triton.language as tl

from pagedkv.engine.layers.kernels.rowwise import silu
from pagedkv.gpu.pdl import release_successor, wait_for_predecessor


@triton.jit
def weight_rows(
    block: tl.tensor, N: tl.tensor, BLOCK_N: tl.constexpr, GATED: tl.constexpr, RUN: tl.constexpr
) -> tl.tensor:
    """A program's `BLOCK_N` rows. If gated, `RUN` gates take turns with their `RUN` values.

    Rows past the end repeat the last one, so that loads need no mask.
    """
    lanes = tl.arange(0, BLOCK_N)
    if GATED:
        outputs = block * (BLOCK_N // 2) + lanes // (2 * RUN) * RUN + lanes % RUN
        rows = tl.minimum(outputs, N - 1) + lanes // RUN % 2 * N
    else:
        rows = tl.minimum(block * BLOCK_N + lanes, N - 1)
    return rows.to(tl.int64)


@triton.jit
def gate_pairs(out: tl.tensor) -> tl.tensor:
    """The activations of a vector whose rows came in runs of 1."""
    gate, up = tl.split(out.reshape(out.shape[0] // 2, 2))
    return silu(gate) * up


@triton.jit
def gate_runs(out: tl.tensor) -> tl.tensor:
    """The activations of a tile [rows, tokens] whose rows came in runs of 8."""
    gate, up = tl.split(out.reshape(out.shape[0] // 16, 2, 8, out.shape[1]).permute(0, 2, 3, 1))
    return (silu(gate) * up).reshape(out.shape[0] // 2, out.shape[1])


@triton.jit
def matvec_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    sum_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    eps: float,
    N: tl.constexpr,
    K: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One token. If there is a norm, every program adds the residual and normalises for itself."""
    release_successor(PDL)
    block = tl.program_id(0)
    rows = weight_rows(block, N, BLOCK_N, GATED, 1)
    columns = tl.arange(0, BLOCK_K)[None, :]
    weight_ptrs = weight_ptr + rows[:, None] * K + columns

    products = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    squares = tl.zeros((1, BLOCK_K), tl.float32)
    for start in tl.static_range(0, K, BLOCK_K):
        offsets = start + columns
        inside = offsets < K
        weights = tl.load(weight_ptrs + start, inside, other=0.0, eviction_policy="evict_first")
        if norm_ptr is not None:
            norm = tl.load(norm_ptr + offsets, inside, other=0.0)
        if start == 0:  # no kernel writes weights, so those above need not wait
            wait_for_predecessor(PDL)
        x = tl.load(x_ptr + offsets, inside, other=0.0).to(tl.float32)
        if norm_ptr is not None:
            x += tl.load(residual_ptr + offsets, inside, other=0.0).to(tl.float32)
            tl.store(sum_ptr + offsets, x, offsets < tl.where(block == 0, K, 0))
            squares += x * x
            x *= norm.to(tl.float32)
        products += weights.to(tl.float32) * x

    out = tl.sum(products, axis=1)
    if norm_ptr is not None:
        out *= tl.rsqrt(tl.sum(squares) / K + eps)
    if bias_ptr is not None:
        out += tl.load(bias_ptr + rows).to(tl.float32)
    if GATED:
        out = gate_pairs(out)
    outputs = block * out.shape[0] + tl.arange(0, out.shape[0])
    tl.store(out_ptr + outputs, out, outputs < N)


@triton.jit
def prefetch(row_ptrs: tl.tensor, span: tl.tensor, LINES: tl.constexpr = 8) -> None:
    """Have L2 fetch the start of each row: some lines of 64 values, or as many as it has."""
    columns = tl.minimum(64 * tl.arange(0, LINES), span - 1)
    instruction: tl.constexpr = "prefetch.global.L2 [$1]; mov.b32 $0, 0;"
    ptrs = row_ptrs[:, None] + columns[None, :]
    tl.inline_asm_elementwise(instruction, "=r,l", [ptrs], tl.int32, is_pure=False, pack=1)


@triton.jit
def store_transposed(
    out_ptr: tl.tensor,
    values: tl.tensor,  # [outputs, tokens]
    first_token: tl.tensor,
    num_tokens: tl.tensor,
    N: tl.tensor,
) -> None:
    tokens = first_token + tl.arange(0, values.shape[1])[None, :]
    outputs = tl.program_id(1) * values.shape[0] + tl.arange(0, values.shape[0])[:, None]
    tl.store(out_ptr + tokens * N + outputs, values, (tokens < num_tokens) & (outputs < N))


@triton.jit(do_not_specialize=["num_tokens"])
def matmul_kernel(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,  # [parts, num_tokens, N]
    num_tokens: tl.tensor,
    N: tl.tensor,
    span: tl.tensor,  # the columns of one part, a multiple of BLOCK_K
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program for each block of tokens, block of rows, and part of the sum over columns."""
    release_successor(PDL)
    block, part = tl.program_id(1), tl.program_id(2)
    rows = weight_rows(block, N, BLOCK_N, False, 1)
    if PDL and tl.program_id(0) == 0:
        prefetch(weight_ptr + (rows * tl.num_programs(2) + part) * span, span)

    # TMA is slow to read past the end, so the last block of tokens overlaps the one before it.
    first_token = tl.minimum(tl.program_id(0) * BLOCK_M, tl.maximum(num_tokens - BLOCK_M, 0))

    wait_for_predecessor(PDL)
    out = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for start in range(0, span, BLOCK_K):
        column = part * span + start
        weights = weight.load([block * BLOCK_N, column])
        out = tl.dot(weights, x.load([first_token, column]).T, out)

    if bias_ptr is not None:
        out += tl.where(part == 0, tl.load(bias_ptr + rows).to(tl.float32), 0.0)[:, None]
    store_transposed(out_ptr + part * num_tokens * N, out, first_token, num_tokens, N)


@triton.jit(do_not_specialize=["num_tokens"])
def gated_matmul_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_tokens: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,  # a multiple of BLOCK_K
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
    ROUNDS: tl.constexpr,  # gates and values, as if they had been stored
) -> None:
    """A program for each block of tokens and block of gates, with the values of those gates."""
    first_token = tl.program_id(0) * BLOCK_M
    tokens = first_token + tl.arange(0, BLOCK_M)[None, :]
    # A thread holds rows 8 apart of a product, so it finds a gate and its value in its registers.
    rows = weight_rows(tl.program_id(1), N, BLOCK_N, True, 8)
    columns = tl.arange(0, BLOCK_K)
    weight_ptrs = weight_ptr + rows[:, None] * K + columns[None, :]  # [BLOCK_N, BLOCK_K]
    x_ptrs = x_ptr + tokens * K + columns[:, None]  # [BLOCK_K, BLOCK_M]
    if PDL and first_token == 0:
        prefetch(weight_ptr + rows * K, K, 1)

    wait_for_predecessor(PDL)
    out = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for start in range(0, K, BLOCK_K):
        x = tl.load(x_ptrs + start, tokens < num_tokens, other=0.0)
        out = tl.dot(tl.load(weight_ptrs + start), x, out)
    release_successor(PDL)  # measured: unlike in the other kernels, any earlier is slower

    if bias_ptr is not None:
        out += tl.load(bias_ptr + rows).to(tl.float32)[:, None]
    if ROUNDS:
        out = out.to(out_ptr.dtype.element_ty).to(tl.float32)
    store_transposed(out_ptr, gate_runs(out), first_token, num_tokens, N)
