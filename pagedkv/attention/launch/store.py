"""The two operators with no matrix product: `write_kv` and `merge_states`."""

import triton
from torch import Tensor

from pagedkv.attention.call import Write, values_in_keys
from pagedkv.attention.kernels.reduce import merge_kernel
from pagedkv.attention.kernels.write import write_kernel
from pagedkv.attention.launch.arguments import split_scale, view
from pagedkv.gpu import runtime

TILE = 2048  # elements that one program moves


def write_kv(write: Write) -> None:
    k, v, k_cache, v_cache, slots, k_scale, v_scale = write
    num_blocks, block_size, num_heads, head_dim = k_cache.shape
    width = triton.next_power_of_2(max(head_dim, v.shape[2]))
    heads = max(1, min(triton.next_power_of_2(num_heads), TILE // width))
    keys = (view(k), view(k_cache), split_scale(k_scale))
    values = (view(v), view(v_cache), split_scale(v_scale))
    runtime.launch(
        write_kernel, (k.shape[0], triton.cdiv(num_heads, heads)), k.device,
        keys, values, slots, block_size, num_blocks,
        NUM_HEADS=num_heads, HEADS=heads, K_DIM=head_dim,
        V_DIM=0 if values_in_keys(k_cache, v_cache) else v.shape[2],
        PDL=runtime.hardware(k.device).has_pdl,
    )  # fmt: skip


def merge_states(outs: Tensor, lses: Tensor, out: Tensor, lse: Tensor) -> None:
    num_parts, head_dim = outs.shape[0], outs.shape[-1]
    lses = lses.reshape(num_parts, -1)
    dims = min(triton.next_power_of_2(head_dim), TILE // 4)
    runtime.launch(
        merge_kernel, (lse.numel(), triton.cdiv(head_dim, dims)), outs.device,
        view(outs.reshape(num_parts, -1, 1, head_dim)), lses, *lses.stride(), out, lse, num_parts,
        HEAD_DIM=head_dim, DIMS=dims, num_warps=1, num_stages=1,
    )  # fmt: skip
