"""QK-norm, rotary embedding and the KV write in one pass over the QKV projection."""

import triton
import triton.language as tl

from pagedkv.gpu.pdl import release_successor, wait_for_predecessor


@triton.jit
def load_halves(ptrs: tl.tensor, inside: tl.tensor, half_stride: int) -> tl.tuple:
    """The two halves of some heads in float32, each [heads, head_dim / 2]."""
    low = tl.load(ptrs, inside, other=0.0)
    high = tl.load(ptrs + half_stride, inside, other=0.0)
    return low.to(tl.float32), high.to(tl.float32)


@triton.jit
def load_rotated(
    source: tl.tuple,
    norm_ptr: tl.tensor,
    eps: float,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    token: tl.tensor,
    heads: tl.tensor,
    dims: tl.tensor,
    inside: tl.tensor,
    HALF: tl.constexpr,
    PDL: tl.constexpr,
) -> tl.tuple:
    """The halves of a token's heads, normalised if there is a norm, and rotated."""
    if norm_ptr is not None:
        low_weight, high_weight = load_halves(norm_ptr + dims, inside, HALF)
    wait_for_predecessor(PDL)
    low, high = load_heads(source, token, heads, dims, inside, HALF)
    cos = tl.load(cos_ptr + token * HALF + dims, inside)
    sin = tl.load(sin_ptr + token * HALF + dims, inside)
    if norm_ptr is not None:
        squares = tl.sum(low * low + high * high, axis=1, keep_dims=True)
        inverse_rms = tl.rsqrt(squares / (2 * HALF) + eps)
        low *= inverse_rms * low_weight
        high *= inverse_rms * high_weight
    return low * cos - high * sin, high * cos + low * sin


@triton.jit
def load_heads(
    source: tl.tuple,
    token: tl.tensor,
    heads: tl.tensor,
    dims: tl.tensor,
    inside: tl.tensor,
    HALF: tl.constexpr,
) -> tl.tuple:
    ptr, token_stride, head_stride, dim_stride = source
    ptrs = ptr + token * token_stride + heads * head_stride + dims * dim_stride
    return load_halves(ptrs, inside, HALF * dim_stride)


@triton.jit
def to_cache_range(values: tl.tensor, scale: tl.tuple, LIMIT: tl.constexpr) -> tl.tensor:
    if scale[0] is not None:
        values /= scale[0]
    if scale[1] is not None:
        values /= tl.load(scale[1]).to(tl.float32)
    if LIMIT is not None:
        values = tl.clamp(values, -LIMIT, LIMIT)
    return values


@triton.jit
def store_heads(
    cache: tl.tuple,
    low: tl.tensor,
    high: tl.tensor,
    scale: tl.tuple,
    slot: tl.tensor,
    heads: tl.tensor,
    dims: tl.tensor,
    inside: tl.tensor,
    HALF: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    ptr, block_stride, offset_stride, head_stride, dim_stride = cache
    ptr += slot // BLOCK_SIZE * block_stride + slot % BLOCK_SIZE * offset_stride
    ptrs = ptr + heads * head_stride + dims.to(tl.int64) * dim_stride
    if slot >= 0:
        tl.store(ptrs, to_cache_range(low, scale, LIMIT), inside)
        tl.store(ptrs + HALF * dim_stride, to_cache_range(high, scale, LIMIT), inside)


@triton.jit(do_not_specialize_on_alignment=["slots_ptr"])
def rope_and_write_kv_kernel(
    q: tl.tuple,  # these five are a pointer followed by its strides
    k: tl.tuple,
    v: tl.tuple,
    k_cache: tl.tuple,
    v_cache: tl.tuple,
    out_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    q_norm_ptr: tl.tensor,
    q_eps: float,
    k_norm_ptr: tl.tensor,
    k_eps: float,
    k_scale: tl.tuple,  # a number and a pointer to one, of which one or both are None
    v_scale: tl.tuple,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    LIMIT: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """For each token, a program for each block of query heads, then for each block of KV heads."""
    release_successor(PDL)
    Q_BLOCKS: tl.constexpr = (NUM_HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    token, block = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    lanes = tl.arange(0, BLOCK_HEADS)[:, None]
    # Every load has the tile's shape, so that none is passed through shared memory to fit it.
    dims = tl.arange(0, BLOCK_HALF)[None, :].broadcast_to(BLOCK_HEADS, BLOCK_HALF)
    if block < Q_BLOCKS:
        heads = block * BLOCK_HEADS + lanes
        inside = (heads < NUM_HEADS) & (dims < HALF)
        low, high = load_rotated(
            q, q_norm_ptr, q_eps, cos_ptr, sin_ptr, token, heads, dims, inside, HALF, PDL
        )
        out_ptrs = out_ptr + (token * NUM_HEADS + heads) * 2 * HALF + dims
        tl.store(out_ptrs, low, inside)
        tl.store(out_ptrs + HALF, high, inside)
    else:
        heads = (block - Q_BLOCKS) * BLOCK_HEADS + lanes
        inside = (heads < NUM_KV_HEADS) & (dims < HALF)
        low, high = load_rotated(
            k, k_norm_ptr, k_eps, cos_ptr, sin_ptr, token, heads, dims, inside, HALF, PDL
        )
        v_low, v_high = load_heads(v, token, heads, dims, inside, HALF)
        slot = tl.load(slots_ptr + token).to(tl.int64)
        store_heads(k_cache, low, high, k_scale, slot, heads, dims, inside, HALF, BLOCK_SIZE, LIMIT)
        store_heads(
            v_cache, v_low, v_high, v_scale, slot, heads, dims, inside, HALF, BLOCK_SIZE, LIMIT
        )
