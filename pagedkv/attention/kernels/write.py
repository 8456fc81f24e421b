"""The kernel that stores new keys and values in their slots."""

import triton
import triton.language as tl

from pagedkv.attention.kernels.views import load_heads, locate, store_heads
from pagedkv.gpu.pdl import release_successor, wait_for_predecessor

FP8_MAX = tl.constexpr(448.0)


@triton.jit(
    do_not_specialize=["block_size", "num_blocks"], do_not_specialize_on_alignment=["slots"]
)
def write_kernel(
    keys: tl.tuple,
    values: tl.tuple,
    slots: tl.tensor,
    block_size: tl.tensor,
    num_blocks: tl.tensor,
    NUM_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is (tokens, tiles of HEADS). `keys` and `values` are each (new, cache, scale).

    V_DIM is 0 where the values are part of the keys.
    """
    wait_for_predecessor(PDL)
    release_successor(PDL)
    token = tl.program_id(0)
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    slot = tl.load(slots + token)
    block, offset = slot // block_size, slot % block_size
    if (slot >= 0) & (block < num_blocks):
        source, target, valid = (0, token, heads), (block, offset, heads), heads < NUM_HEADS
        copy_heads(keys, source, target, valid, K_DIM, SCALED=True)
        if V_DIM > 0:
            copy_heads(values, source, target, valid, V_DIM, SCALED=True)


@triton.jit
def copy_heads(
    views: tl.tuple,
    source: tl.tuple,
    target: tl.tuple,
    valid: tl.tensor,
    HEAD_DIM: tl.constexpr,
    SCALED: tl.constexpr = False,
) -> None:
    """`views` is (new, cache), and a scale if SCALED. Both places are (outer, token, head)."""
    new, cache = views[0], views[1]
    SIZE: tl.constexpr = triton.next_power_of_2(HEAD_DIM)
    data = load_heads(new, locate(new, source[0], source[1], source[2]), valid, 0, SIZE, HEAD_DIM)
    if SCALED:
        scale = views[2]
        if scale[1] is not None:
            data = tl.div_rn(data.to(tl.float32), tl.load(scale[1]).to(tl.float32))
        if scale[0] is not None:
            data = tl.div_rn(data.to(tl.float32), scale[0])
    if cache.data.dtype.element_ty.is_fp8():
        data = tl.minimum(tl.maximum(data.to(tl.float32), -FP8_MAX), FP8_MAX)
    store_heads(cache, locate(cache, target[0], target[1], target[2]), valid, data, HEAD_DIM)
