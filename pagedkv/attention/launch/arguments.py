"""The arguments that several kernels take."""

import functools

import torch
import triton.language as tl
from torch import Tensor

from pagedkv.attention.call import Call, Scale, values_in_keys
from pagedkv.attention.checks import FP8
from pagedkv.attention.kernels.softmax import Layout, Scaling
from pagedkv.attention.kernels.views import Operands, Results, View
from pagedkv.attention.tiles.rules import HeadShape, padded
from pagedkv.gpu import runtime
from pagedkv.gpu.runtime import Hardware


def view(tensor: Tensor) -> View:
    """Of [outer, token, head, dim], or of [token, head, dim]."""
    strides = tensor.stride()
    return View(tensor, *strides) if len(strides) == 4 else View(tensor, 0, *strides)


def qkv(call: Call) -> Operands:
    return Operands(view(call.q), view(call.k_cache), view(call.v_cache))


def qkv_with_fixed_pages(call: Call) -> Operands:
    """With the strides of blocks and tokens compiled in, which a cache keeps for life."""
    q, *caches = qkv(call)
    if call.block_tables is not None:
        caches = [
            x._replace(outer=tl.constexpr(x.outer), token=tl.constexpr(x.token)) for x in caches
        ]
    return Operands(q, *caches)


def results(call: Call) -> Results:
    lse = None if call.lse is None else view(call.lse[..., None])
    return Results(view(call.out), lse, None if call.sinks is None else (call.sinks,))


def table_stride(call: Call) -> int:
    return 0 if call.block_tables is None else call.block_tables.stride(0)


def split_scale(scale: Scale) -> tuple[float | None, Tensor | None]:
    """A scale as a number known to the host, or as a tensor for the kernel to load."""
    return (None, scale) if isinstance(scale, Tensor) else (scale, None)


def scaling(call: Call) -> Scaling:
    k_factor, k_tensor = split_scale(call.k_scale)
    v_factor, v_tensor = split_scale(call.value_scale)
    scores = call.scale * (k_factor or 1.0)
    slopes = call.alibi_slopes
    stride = None if slopes is None else slopes.stride(0)
    return Scaling(scores, v_factor or 1.0, k_tensor, v_tensor, call.soft_cap, slopes, stride)


def head_shape(call: Call) -> HeadShape:
    q, k_cache, v_cache = call.q, call.k_cache, call.v_cache
    _, _, num_kv_heads, head_dim = k_cache.shape
    return HeadShape(
        q.shape[-2],
        num_kv_heads,
        head_dim,
        v_cache.shape[3],
        q.dtype,
        k_cache.dtype,
        values_in_keys(k_cache, v_cache),
    )


def compile_key(call: Call) -> tuple[object, ...]:
    """Equal for calls that differ only in their sizes and hints."""
    kinds = (getattr(field, "dtype", type(field)) for field in call._replace(max_query_len=None))
    return call.q.device, head_shape(call), block_size(call), call.causal, *kinds


def stages(paged_stages: int, call: Call) -> int:
    """With no table to load first, half the stages give as many K/V buffers."""
    return (paged_stages + 1) // 2 if call.block_tables is None else paged_stages


def block_size(call: Call) -> int:
    return 0 if call.block_tables is None else call.k_cache.shape[1]


def layout(call: Call, rows: int, keys: int, *, transposed: bool = False) -> Layout:
    paging = block_size(call), call.k_cache.stride() == call.v_cache.stride()
    card = runtime.hardware(call.q.device)
    shape = head_shape(call)
    paired = shape.kv_dtype == FP8 and rows == 16 and not transposed and _has_pairs(card, call)
    return _layout(
        card, shape, paging, (rows, keys, transposed), paired, call.alibi_slopes is not None
    )


def _has_pairs(card: Hardware, call: Call) -> bool:
    """Whether `load_pairs` can read this fp8 V: it widens to fp16, and loads 16 bytes at a time."""
    values = call.v_cache
    *outer, dim = values.stride()
    return (
        card.capability >= 89
        and call.q.dtype != torch.float32
        and not values_in_keys(call.k_cache, values)
        and dim == 1
        and values.shape[3] >= 32
        and all(size % 16 == 0 for size in (values.data_ptr(), values.shape[3], *outer))
    )


@functools.cache
def _layout(
    card: Hardware,
    shape: HeadShape,
    paging: tuple[int, bool],
    tile: tuple[int, int, bool],
    paired: bool,
    alibi: bool,
) -> Layout:
    dot_bits = 0
    if shape.dtype == torch.bfloat16 and card.name == "interpreter":
        dot_bits = 32  # the interpreter multiplies bf16 wrongly
    elif shape.dtype == torch.bfloat16 and shape.kv_dtype == FP8:
        dot_bits = 16
    fields = (
        shape.num_heads,
        shape.group_size,
        shape.head_dim,
        shape.v_head_dim,
        *shape.key_parts,
        padded(shape.v_head_dim),
        shape.reuses_keys,
        *paging,
        *tile,
        dot_bits,
        paired,
        tile[0] >= 64 and shape.v_head_dim > 256,
        alibi,
    )
    return Layout(*map(tl.constexpr, fields))
