"""Which calls the Hopper split kernel serves, and its launch."""

from typing import Any

import torch

from pagedkv.attention.call import Call
from pagedkv.attention.launch import arguments, tma
from pagedkv.attention.tiles.rules import HeadShape
from pagedkv.gpu import runtime

ROWS = 64  # of a warpgroup's product
ROW_COST = 128  # what starting a row takes, in keys
_PIECE = 16
_KEYS = 64  # in a tile; a larger one makes short rows slower
_BYTES_IN_FLIGHT = 64 << 10  # of each SM; with more, the memory as a whole gets slower
_PREFETCH = 128  # keys


def serves(shape: HeadShape, block_size: int) -> bool:
    """Whether the kernel is written for these heads and blocks."""
    return (
        shape.head_dim == shape.v_head_dim in (64, 128)
        and shape.dtype == shape.kv_dtype in (torch.float16, torch.bfloat16)
        and not shape.values_in_keys
        and block_size % _PIECE == 0
    )


def supports(call: Call) -> bool:
    """Whether `run` can serve this call, on a Hopper card."""
    return (
        serves(arguments.head_shape(call), arguments.block_size(call))
        and all(map(tma.is_tileable, (call.q, call.k_cache, call.v_cache, call.out)))
        and call.scale > 0
        and call.k_scale is None
        and call.v_scale is None
    )


def run(call: Call, num_programs: int, values: tuple[Any, ...], queries: int) -> None:
    """`values` are the kernel's arguments from `results` on."""
    from pagedkv.attention.kernels.hopper.split.kernel import hopper_split

    runtime.launch(
        hopper_split, (num_programs,), call.q.device,
        arguments.qkv(call), tma.describe(call.k_cache, _PIECE), tma.describe(call.v_cache, _PIECE),
        *values,
        L=arguments.layout(call, ROWS, _KEYS), QUERIES=queries,
        STAGES=_BYTES_IN_FLIGHT // (_KEYS * arguments.head_shape(call).bytes_per_key),
        PREFETCH=_PREFETCH, PDL=True, num_warps=4,
    )  # fmt: skip
