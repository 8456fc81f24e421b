"""Which calls the MLA kernel serves, and its launch."""

from typing import Any

import torch

from pagedkv.attention.call import Call, Workspace
from pagedkv.attention.kernels.hopper.mla.shapes import HEADS, LATENT, PIECE, ROPE, SLAB
from pagedkv.attention.kernels.views import Partials
from pagedkv.attention.launch import arguments
from pagedkv.attention.tiles.rules import HeadShape
from pagedkv.gpu import runtime


def serves(shape: HeadShape) -> bool:
    """Whether the kernel is written for these heads."""
    return (
        shape.num_kv_heads == 1
        and shape.head_dim == LATENT.value + ROPE.value
        and shape.v_head_dim == LATENT.value
        and shape.values_in_keys
        and shape.dtype in (torch.float16, torch.bfloat16)
        and shape.kv_dtype == shape.dtype
    )


def supports(call: Call) -> bool:
    """Whether `run` can serve this call, on a Hopper card."""
    return (
        serves(arguments.head_shape(call))
        and call.query_starts is None
        and call.scale > 0
        and all(x is None for x in (call.window, call.soft_cap, call.k_scale, call.v_scale))
        and _block_size(call) % PIECE.value == 0
        and _is_aligned(call.q)
        and _is_aligned(call.k_cache)
    )


def count_head_tiles(num_heads: int) -> int:
    """The programs that a worker needs to cover all heads. Each fills an SM."""
    return -(-num_heads // HEADS.value)


def run(call: Call, workspace: Workspace) -> None:
    """Attend to the workspace's items, leaving the rows that are split to the reduce."""
    from pagedkv.attention.kernels.hopper.mla.kernel import mla_split_kernel

    q, cache, num_heads, slopes = call.q, call.k_cache, call.q.shape[1], call.alibi_slopes
    runtime.launch(
        mla_split_kernel, (workspace.merges.shape[0] * count_head_tiles(num_heads),), q.device,
        arguments.view(q), arguments.view(cache), _describe(cache),
        call.block_tables, arguments.table_stride(call), workspace.items, arguments.results(call),
        Partials(workspace.partial_out, workspace.partial_lse), float(call.scale),
        slopes, 0 if slopes is None else slopes.stride(0),
        call.batch_size, call.capacity, cache.shape[0],
        NUM_HEADS=num_heads, BLOCK_SIZE=_block_size(call), PDL=True,
        num_warps=8, maxnreg=128,  # an equal share for 16 warps, until they trade
    )  # fmt: skip


def _block_size(call: Call) -> int:
    """0 for a contiguous cache, whose length must not be compiled in."""
    return 0 if call.block_tables is None else call.k_cache.shape[1]


def _is_aligned(tensor: torch.Tensor) -> bool:
    """Whether TMA can address its heads, and Triton can tell that they start on 16 bytes."""
    outer, inner, *_, dim = tensor.stride()
    return (
        dim == 1
        and min(outer, inner, tensor.numel()) > 0
        and tensor.data_ptr() % 16 == outer % 16 == inner % 16 == 0
    )


def _describe(cache: torch.Tensor) -> Any:
    """A TMA descriptor of [blocks, tokens, dim], which copies one slab of a piece."""
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    shape, strides = cache.shape, cache.stride()
    box = [1, PIECE.value, SLAB.value]
    layout = NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=3)
    return TensorDescriptor(cache, [*shape[:2], shape[3]], [*strides[:2], 1], box, layout)
