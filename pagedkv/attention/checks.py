"""Argument checks that need no look at device memory. They run on every call, so they are lean."""

import math
import numbers
from typing import Any, cast

import torch
from torch import Tensor

from pagedkv.attention.call import Scale, Write, values_in_keys
from pagedkv.errors import InvalidArgumentError

FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32)
FP8 = torch.float8_e4m3fn
CACHE_TYPES = (*FLOAT_TYPES, FP8)
INDEX_TYPES = (torch.int32, torch.int64)
MAX_POSITION = 2**30  # the sum of two positions fits an int32
MAX_SPLITS = 256

CACHE_AXES = ("num_blocks", "block_size", "num_kv_heads", "head_dim")


def tensor(
    name: str,
    value: Any,
    axes: tuple[str, ...],
    dtypes: tuple[torch.dtype, ...],
    device: torch.device | None = None,
) -> None:
    """Check a tensor's rank, dtype and device."""
    if not isinstance(value, Tensor):
        raise InvalidArgumentError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.ndim != len(axes):
        raise InvalidArgumentError(
            f"{name} must have shape [{', '.join(axes)}], not {list(value.shape)}"
        )
    if value.dtype not in dtypes:
        allowed = " or ".join(str(dtype) for dtype in dtypes)
        raise InvalidArgumentError(f"{name} must be {allowed}, not {value.dtype}")
    if device is not None and value.device != device:
        raise InvalidArgumentError(f"{name} is on {value.device}, but must be on {device}")


def shape(name: str, value: Tensor, expected: tuple[int, ...], reason: str) -> None:
    if value.shape != expected:
        raise InvalidArgumentError(
            f"{name} must have shape {list(expected)} {reason}, not {list(value.shape)}"
        )


def caches(k_cache: Tensor, v_cache: Tensor, device: torch.device) -> None:
    tensor("k_cache", k_cache, CACHE_AXES, CACHE_TYPES, device)
    tensor("v_cache", v_cache, CACHE_AXES, (k_cache.dtype,), device)
    num_blocks, block_size, num_kv_heads, _ = k_cache.shape
    expected = (num_blocks, block_size, num_kv_heads, v_cache.shape[3])
    shape("v_cache", v_cache, expected, "to match k_cache")


def heads(q: Tensor, k: Tensor, v: Tensor, k_name: str = "k_cache") -> None:
    """Check that queries, keys and values, each [..., heads, dim], belong together."""
    *_, num_heads, head_dim = q.shape
    *_, num_kv_heads, key_dim = k.shape
    if key_dim != head_dim:
        raise InvalidArgumentError(f"q has head size {head_dim}, but {k_name} has {key_dim}")
    if not (num_heads and num_kv_heads and head_dim and v.shape[-1]):
        raise InvalidArgumentError(f"q, {k_name} and the values need heads of a size above 0")
    if num_heads % num_kv_heads:
        raise InvalidArgumentError(
            f"q has {num_heads} heads, which is no multiple of {k_name}'s {num_kv_heads}"
        )
    if k.dtype not in (q.dtype, FP8):
        raise InvalidArgumentError(f"q is {q.dtype}, but {k_name} is {k.dtype}")


def rows(block_tables: Tensor | None, seq_lens: Tensor, device: torch.device) -> None:
    tensor("seq_lens", seq_lens, ("batch",), INDEX_TYPES, device)
    if block_tables is not None:
        tensor("block_tables", block_tables, ("batch", "max_blocks"), INDEX_TYPES, device)
        if block_tables.shape[0] != seq_lens.shape[0]:
            raise InvalidArgumentError(
                f"block_tables has {block_tables.shape[0]} rows, "
                f"but seq_lens has {seq_lens.shape[0]}"
            )


def paged(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, block_tables: Tensor | None, seq_lens: Any
) -> None:
    """Check the arguments that all paged operators share."""
    tensor("q", q, ("tokens", "num_heads", "head_dim"), FLOAT_TYPES)
    device = q.device
    caches(k_cache, v_cache, device)
    heads(q, k_cache, v_cache)
    rows(block_tables, seq_lens, device)
    if block_tables is None and k_cache.shape[0] < seq_lens.shape[0]:
        raise InvalidArgumentError(
            f"without block_tables, k_cache needs a block for each of the {seq_lens.shape[0]} "
            f"rows, but has {k_cache.shape[0]}"
        )


def output(out: Tensor | None, q: Tensor, v_head_dim: int) -> Tensor:
    """The caller's `out`, checked, or a new tensor."""
    expected = (*q.shape[:-1], v_head_dim)
    if out is None:
        return q.new_empty(expected)
    tensor("out", out, ("...",) * q.ndim, (q.dtype,), q.device)
    shape("out", out, expected, "to match q and the values")
    if 0 in out.stride() and any(n > 1 and not s for n, s in zip(expected, out.stride())):  # noqa: B905
        raise InvalidArgumentError("out must not be an expanded tensor")
    return out


def integer(name: str, value: Any, low: int = 1, high: int = MAX_POSITION) -> int:
    is_integer = isinstance(value, (int, torch.SymInt, numbers.Integral))
    if not is_integer or isinstance(value, bool) or not low <= value <= high:
        raise InvalidArgumentError(
            f"{name} must be an integer from {low:,} to {high:,}, not {value!r}"
        )
    return cast(int, value) if isinstance(value, (int, torch.SymInt)) else int(value)


def optional_integer(name: str, value: Any, low: int = 1, high: int = MAX_POSITION) -> int | None:
    return None if value is None else integer(name, value, low, high)


def number(name: str, value: Any, *, positive: bool) -> float:
    is_real = isinstance(value, (float, int, numbers.Real)) and not isinstance(value, bool)
    if not is_real or not (0 if positive else -math.inf) < value < math.inf:
        kind = "a finite number above 0" if positive else "a finite number"
        raise InvalidArgumentError(f"{name} must be {kind}, not {value!r}")
    return float(value)


def softmax_scale(scale: Any, head_dim: int) -> float:
    return head_dim**-0.5 if scale is None else number("scale", scale, positive=False)


def soft_cap(value: Any) -> float | None:
    return None if value is None else number("soft_cap", value, positive=True)


def window(value: Any, causal: bool) -> int | None:
    if value is not None and not causal:
        raise InvalidArgumentError("window needs causal=True")
    return optional_integer("window", value)


def cache_scale(name: str, value: Any, device: torch.device) -> Scale:
    if value is None:
        return None
    if not isinstance(value, Tensor):
        return number(name, value, positive=True)
    if value.numel() != 1 or value.dtype not in FLOAT_TYPES or value.device != device:
        raise InvalidArgumentError(
            f"{name} must be a number, or a float tensor of one element on {device}, "
            f"not {value.dtype} of shape {list(value.shape)} on {value.device}"
        )
    return value


def sinks(value: Any, q: Tensor) -> Tensor | None:
    """`q` is [..., heads, dim]."""
    if value is None:
        return None
    tensor("sinks", value, ("num_heads",), FLOAT_TYPES, q.device)
    shape("sinks", value, q.shape[-2:-1], "to match q")
    return unit_stride(value)


def alibi_slopes(value: Any, q: Tensor, batch_size: int) -> Tensor | None:
    """Slopes for each head, or for each row and head, as [batch, heads]."""
    if value is None:
        return None
    sizes = {"batch": batch_size, "num_heads": q.shape[-2]}
    axes = ("batch", "num_heads") if getattr(value, "ndim", 1) > 1 else ("num_heads",)
    tensor("alibi_slopes", value, axes, FLOAT_TYPES, q.device)
    shape("alibi_slopes", value, tuple(sizes[axis] for axis in axes), "for this batch and q")
    return unit_stride(value).expand(*sizes.values())


def one_scale_for_mla(write: Write) -> None:
    """Tensors are not compared, which would sync."""
    k_scale = 1.0 if write.k_scale is None else write.k_scale
    known = isinstance(k_scale, float) and isinstance(write.v_scale, float)
    if known and write.v_scale != k_scale and values_in_keys(write.k_cache, write.v_cache):
        raise InvalidArgumentError(
            f"v_scale must equal k_scale, {k_scale}, since v_cache is a view of k_cache"
        )


def unit_stride(indices: Tensor) -> Tensor:
    """Kernels step through these small tensors one element at a time."""
    return indices if indices.stride(-1) == 1 else indices.contiguous()
