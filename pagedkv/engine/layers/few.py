"""Which products the kernel for a handful of tokens takes, and its launch."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from pagedkv.attention.backends import hopper_choice
from pagedkv.attention.kernels.hopper import releases
from pagedkv.engine.layers.values import Dense
from pagedkv.gpu import runtime


class Share(NamedTuple):
    """How the columns are shared out."""

    num_warps: int
    warp_columns: int  # in each step
    num_parts: int = 1


MAX_TOKENS = 8
MIN_COLUMNS = 0
PLAIN = Share(8, 256)
GATED = Share(8, 256)
SPLIT = Share(8, 256, 1)
ALIGNMENT = 32  # the columns that a warp loads at once


def serves(x: Tensor, weight: Tensor) -> bool:
    """Of the skinny products. Gluon changes with each release, and no trial covers this kernel."""
    return (
        1 < len(x) <= MAX_TOKENS
        and weight.shape[1] >= MIN_COLUMNS
        and releases.installed() in releases.KNOWN
        and hopper_choice.is_chosen(x.device)
    )


def matmul(x: Tensor, projection: Dense, *, gated: bool = False, may_split: bool = False) -> Tensor:
    """[parts, tokens, outputs]. Several parts are kept in float32."""
    from pagedkv.engine.layers.kernels.few import ROWS, few_tokens_kernel

    num_tokens, (num_rows, num_columns) = len(x), projection.weight.shape
    num_warps, warp_columns, num_parts = GATED if gated else SPLIT if may_split else PLAIN
    if num_columns % (num_parts * ALIGNMENT):
        num_parts = 1
    span = num_columns // num_parts
    needed = max(ALIGNMENT, triton.next_power_of_2(triton.cdiv(span, num_warps)))
    size = num_parts, num_tokens, num_rows // 2 if gated else num_rows
    out = x.new_empty(size, dtype=torch.float32 if num_parts > 1 else x.dtype)
    runtime.launch(
        few_tokens_kernel,
        (triton.cdiv(num_rows, ROWS.value), num_parts),
        out.device,
        *(x.contiguous(), *projection, out, num_tokens),
        N=size[2],
        K=num_columns,
        SPAN=span,
        GATED=gated,
        TOKENS=max(8, triton.next_power_of_2(num_tokens)),
        WARP_COLUMNS=min(warp_columns, needed),
        PDL=runtime.hardware(x.device).has_pdl,
        num_warps=num_warps,
    )
    return out
