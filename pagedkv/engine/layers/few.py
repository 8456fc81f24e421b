"""Which products the kernel for a handful of tokens takes, and its launch."""

import triton
from torch import Tensor

from pagedkv.attention.backends import hopper_choice
from pagedkv.attention.kernels.hopper import releases
from pagedkv.engine.layers.values import Dense
from pagedkv.gpu import runtime

MAX_TOKENS = 8
MAX_WEIGHTS = 2**23  # larger ones measured faster through a deep pipeline
NUM_WARPS = 8
MIN_WARP_COLUMNS, MAX_WARP_COLUMNS = 32, 256  # in each step


def serves(x: Tensor, weight: Tensor) -> bool:
    """Of the skinny products. Gluon changes with each release, and no trial covers this kernel."""
    return (
        1 < len(x) <= MAX_TOKENS
        and weight.numel() <= MAX_WEIGHTS
        and releases.installed() in releases.KNOWN
        and hopper_choice.is_chosen(x.device)
    )


def matmul(x: Tensor, projection: Dense, *, gated: bool = False) -> Tensor:
    from pagedkv.engine.layers.kernels.few import ROWS, few_tokens_kernel

    num_rows, num_columns = projection.weight.shape
    share = triton.next_power_of_2(triton.cdiv(num_columns, NUM_WARPS))
    out = x.new_empty(len(x), num_rows // 2 if gated else num_rows)
    runtime.launch(
        few_tokens_kernel,
        (triton.cdiv(num_rows, ROWS.value),),
        out.device,
        *(x.contiguous(), *projection, out, len(x)),
        N=out.shape[1],
        K=num_columns,
        GATED=gated,
        TOKENS=MAX_TOKENS,
        WARP_COLUMNS=min(max(share, MIN_WARP_COLUMNS), MAX_WARP_COLUMNS),
        PDL=runtime.hardware(x.device).has_pdl,
        num_warps=NUM_WARPS,
    )
    return out
