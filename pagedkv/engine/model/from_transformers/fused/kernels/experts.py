"""Products with the experts that each token chose. A pair is a token and one of its choices."""

import triton
import triton.language as tl

from pagedkv.gpu.pdl import release_successor, wait_for_predecessor


@triton.jit
def _load_choices(
    choices_ptr: tl.tensor, pairs: tl.tensor, num_pairs: int, EXPERTS: tl.constexpr
) -> tl.tensor:
    """`EXPERTS` past the end. transformers gives a choice that is out of range no weight."""
    choices = tl.load(choices_ptr + pairs, pairs < num_pairs, other=0).to(tl.int32)
    return tl.where(pairs < num_pairs, tl.minimum(tl.maximum(choices, 0), EXPERTS - 1), EXPERTS)


@triton.jit(do_not_specialize=["num_pairs"])
def sort_pairs_kernel(
    choices_ptr: tl.tensor,
    order_ptr: tl.tensor,  # the pairs, by expert
    stops_ptr: tl.tensor,  # where each expert's end in that order
    num_pairs: int,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A counting sort, with one program for each expert."""
    release_successor(PDL)
    expert, lanes = tl.program_id(0), tl.arange(0, BLOCK)

    wait_for_predecessor(PDL)
    earlier = tl.zeros([BLOCK], tl.int32)
    for first in range(0, num_pairs, BLOCK):
        choices = _load_choices(choices_ptr, first + lanes, num_pairs, EXPERTS)
        earlier += (choices < expert).to(tl.int32)
    stop = tl.sum(earlier)
    for first in range(0, num_pairs, BLOCK):
        is_mine = _load_choices(choices_ptr, first + lanes, num_pairs, EXPERTS) == expert
        ranks = tl.cumsum(is_mine.to(tl.int32), 0)
        tl.store(order_ptr + stop + ranks - 1, first + lanes, is_mine)
        stop += tl.sum(is_mine.to(tl.int32))
    tl.store(stops_ptr + expert, stop)


@triton.jit
def _load_columns(
    ptrs: tl.tensor, columns: tl.tensor, K: tl.constexpr, IS_EVEN: tl.constexpr
) -> tl.tensor:
    return tl.load(ptrs) if IS_EVEN else tl.load(ptrs, columns < K, other=0.0)


@triton.jit
def expert_matmul_kernel(
    x_ptr: tl.tensor,  # a row for each PAIRS_PER_ROW pairs
    weight_ptr: tl.tensor,  # [EXPERTS, N, K], or 2 N if gated: the gates, then their values
    bias_ptr: tl.tensor,
    shares_ptr: tl.tensor,  # a factor for each pair
    out_ptr: tl.tensor,  # [pairs, N]
    order_ptr: tl.tensor,
    stops_ptr: tl.tensor,
    ROW_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program for each block of outputs and tile of one expert's pairs. Spare ones do nothing.

    The product is transposed: tensor cores want 64 rows on the left, but take few on the right.
    """
    ROWS: tl.constexpr = 2 * N if GATED else N
    tile, experts = tl.program_id(1), tl.arange(0, BLOCK_EXPERTS)

    wait_for_predecessor(PDL)
    stops = tl.load(stops_ptr + experts, experts < EXPERTS, other=0)
    starts = tl.load(stops_ptr + experts - 1, (experts > 0) & (experts < EXPERTS), other=0)
    sizes = tl.cdiv(stops - starts, BLOCK_M)
    ends = tl.cumsum(sizes, 0)
    expert = tl.sum((ends <= tile).to(tl.int32))
    if expert < EXPERTS:
        first = tl.sum(tl.where(experts == expert, starts + (tile - ends + sizes) * BLOCK_M, 0))
        places, stop = first + tl.arange(0, BLOCK_M), tl.load(stops_ptr + expert)
        # Pairs and rows past the end repeat the last one, so that loads need no mask.
        pairs = tl.load(order_ptr + tl.minimum(places, stop - 1)).to(tl.int64)[None, :]
        outputs = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
        rows = outputs if N % BLOCK_N == 0 else tl.minimum(outputs, N - 1)
        columns = tl.arange(0, BLOCK_K)
        x_ptrs = x_ptr + pairs // PAIRS_PER_ROW * K + columns[:, None]
        weight_ptrs = weight_ptr + expert.to(tl.int64) * (ROWS * K)
        weight_ptrs += rows * ROW_STRIDE + columns[None, :] * COLUMN_STRIDE

        out = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
        values = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
        for start in range(0, K, BLOCK_K):
            x = _load_columns(x_ptrs + start, start + columns[:, None], K, K % BLOCK_K == 0)
            ptrs, reach = weight_ptrs + start * COLUMN_STRIDE, start + columns[None, :]
            weights = _load_columns(ptrs, reach, K, K % BLOCK_K == 0)
            out = tl.dot(weights, x, out, input_precision="ieee")
            if GATED:
                weights = _load_columns(ptrs + N * ROW_STRIDE, reach, K, K % BLOCK_K == 0)
                values = tl.dot(weights, x, values, input_precision="ieee")
        release_successor(PDL)

        if bias_ptr is not None:
            out += tl.load(bias_ptr + expert * ROWS + rows).to(tl.float32)
            if GATED:
                values += tl.load(bias_ptr + expert * ROWS + N + rows).to(tl.float32)
        if GATED:
            out *= tl.sigmoid(out) * values
        if shares_ptr is not None:
            out *= tl.load(shares_ptr + pairs).to(tl.float32)
        tl.store(out_ptr + pairs * N + outputs, out, (places[None, :] < stop) & (outputs < N))
