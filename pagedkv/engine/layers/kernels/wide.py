"""The gated product for many tokens, whose time goes to arithmetic."""

import triton
import triton.language as tl

from pagedkv.engine.layers.kernels.rowwise import silu
from pagedkv.gpu.pdl import release_successor, wait_for_predecessor

BAND = tl.constexpr(16)  # blocks of tokens that pass over the weights together, and stay in L2


@triton.jit(do_not_specialize=["num_tokens"])
def wide_gated_matmul_kernel(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,  # [2, N, K]: the gates, and their values
    out: tl.tensor_descriptor,
    num_tokens: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,  # gates and values together
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program for each SM, which loads its next tile while it stores the last."""
    GATES: tl.constexpr = BLOCK_N // 2
    ACROSS: tl.constexpr = N // GATES
    PER_BAND: tl.constexpr = BAND * ACROSS
    down = tl.cdiv(num_tokens, BLOCK_M)
    wait_for_predecessor(PDL)
    for tile in tl.range(tl.program_id(0), down * ACROSS, tl.num_programs(0), flatten=True):
        band = tile // PER_BAND
        top, place = band * BAND, tile - band * PER_BAND
        height = tl.minimum(down - top, BAND)
        token, row = (top + place % height) * BLOCK_M, place // height * GATES
        sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for column in range(0, K, BLOCK_K):
            weights = weight.load([0, row, column]).reshape(BLOCK_N, BLOCK_K)
            sums = tl.dot(x.load([token, column]), weights.T, sums)
        # Rounded as if they had been stored, so that the choice of kernel changes no bit.
        sums = sums.to(out.dtype).to(tl.float32)
        gate, up = sums.reshape(BLOCK_M, 2, GATES).permute(0, 2, 1).split()
        out.store([token, row], (silu(gate) * up).to(out.dtype))
    release_successor(PDL)
