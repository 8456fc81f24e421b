"""Each fused kernel in plain torch: what the CPU runs, and what the kernels are tested against."""

import torch
from torch import Tensor
from torch.nn import functional

from pagedkv.engine.layers.values import Dense, Norm, Rope, Scale


def linear(x: Tensor, projection: Dense) -> Tensor:
    return functional.linear(x, projection.weight, projection.bias)


def linear_parts(x: Tensor, projection: Dense) -> Tensor:
    return linear(x, projection)[None]


def add_rms_norm(update: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    residual = sum(update.unbind(), residual).to(residual.dtype)
    return rms_norm(residual, norm), residual


def silu_multiply(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return functional.silu(gate).mul_(up)


def norm_linear(
    update: Tensor, residual: Tensor, norm: Norm, projection: Dense, gated: bool
) -> tuple[Tensor, Tensor]:
    normed, residual = add_rms_norm(update, residual, norm)
    out = linear(normed, projection)
    return silu_multiply(out) if gated else out, residual


def rope_and_write_kv(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    rope: Rope,
    k_scale: Scale,
    v_scale: Scale,
) -> Tensor:
    cos, sin = rope.cos[:, None], rope.sin[:, None]
    k = rotate(k, cos, sin, rope.k_norm)
    written = slots >= 0
    if not written.all():
        slots, k, v = slots[written], k[written], v[written]
    block_size = k_cache.shape[1]
    places = (slots // block_size, slots % block_size)
    k_cache[places] = _to_cache_dtype(k, k_cache.dtype, k_scale)
    v_cache[places] = _to_cache_dtype(v, v_cache.dtype, v_scale)
    return rotate(q, cos, sin, rope.q_norm).to(q.dtype)


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], norm.weight.to(x.dtype), norm.eps)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor, norm: Norm | None) -> Tensor:
    heads = heads.float() if norm is None else rms_norm(heads.float(), norm)
    low, high = heads.chunk(2, dim=-1)
    halves = (low * cos).addcmul_(high, sin, value=-1), (high * cos).addcmul_(low, sin)
    return torch.cat(halves, dim=-1)


def _to_cache_dtype(values: Tensor, dtype: torch.dtype, scale: Scale) -> Tensor:
    if scale is not None:
        values = values.float() / scale
    if dtype.itemsize == 1:  # e4m3 has no infinity, so a value out of range would become NaN
        values = values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return values.to(dtype)
