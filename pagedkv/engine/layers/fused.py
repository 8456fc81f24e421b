"""Launch the layers' Triton kernels. No compiled kernel depends on the exact number of tokens."""

from typing import Any

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from pagedkv.engine.layers import few, reference, tiles
from pagedkv.engine.layers.kernels.rope import rope_and_write_kv_kernel
from pagedkv.engine.layers.kernels.rowwise import add_rms_norm_kernel, silu_multiply_kernel
from pagedkv.engine.layers.kernels.skinny import gated_matmul_kernel, matmul_kernel, matvec_kernel
from pagedkv.engine.layers.kernels.wide import wide_gated_matmul_kernel
from pagedkv.engine.layers.values import Dense, Norm, Rope, Scale
from pagedkv.gpu import runtime

ELEMENTS_PER_WARP = 256  # one 16-byte load of 16-bit values for each thread
SILU_BLOCK = 1024
ROPE_BLOCK_HEADS = 8
MATVEC_MAX_COLUMNS = 4096


def linear(x: Tensor, projection: Dense) -> Tensor:
    if not _is_skinny(x, projection):
        return reference.linear(x, projection)
    if few.serves(x, projection.weight):
        return few.matmul(x, projection)
    return matvec(x, projection) if len(x) == 1 else matmul(x, projection)[0]


def linear_parts(x: Tensor, projection: Dense) -> Tensor:
    if len(x) > 1 and _is_skinny(x, projection) and not few.serves(x, projection.weight):
        return matmul(x, projection, may_split=True)
    return linear(x, projection)[None]


def norm_linear(
    update: Tensor, residual: Tensor, norm: Norm, projection: Dense, gated: bool
) -> tuple[Tensor, Tensor]:
    skinny = _is_skinny(residual, projection)
    if skinny and update.shape[:2] == (1, 1):
        total = torch.empty_like(residual)
        prologue = (residual.contiguous(), total, *norm)
        return matvec(update[0], projection, gated=gated, prologue=prologue), total
    normed, total = add_rms_norm(update, residual, norm)
    if skinny and gated and few.serves(normed, projection.weight):
        return few.matmul(normed, projection, gated=True), total
    if skinny and gated:
        return gated_matmul(normed, projection), total
    if gated and is_wide(normed, projection):
        return wide_gated_matmul(normed, projection.weight), total
    out = linear(normed, projection)
    return silu_multiply(out) if gated else out, total


def matvec(
    x: Tensor, projection: Dense, *, gated: bool = False, prologue: tuple = (None, None, None, 0.0)
) -> Tensor:
    """Project one token. `prologue` is a residual, where its sum with `x` goes, and a norm."""
    num_rows, num_columns = projection.weight.shape
    out = x.new_empty(1, num_rows // 2 if gated else num_rows)
    block_k = min(triton.next_power_of_2(num_columns), MATVEC_MAX_COLUMNS)
    block_n, warps = _matvec_tile(num_rows, block_k, has_norm=prologue[0] is not None)
    launch(
        matvec_kernel,
        (triton.cdiv(num_rows, block_n),),
        out.device,
        x.contiguous(),
        *projection,
        out,
        *prologue,
        N=out.shape[1],
        K=num_columns,
        GATED=gated,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        num_warps=warps,
    )
    return out


def _matvec_tile(num_rows: int, block_k: int, *, has_norm: bool) -> tuple[int, int]:
    """Rows in a program, and its warps. Every program repeats a norm, so few are better."""
    if has_norm and block_k <= 1024:
        return 8, 1
    return 4 if has_norm or num_rows > 8192 else 2, num_warps(block_k)


def matmul(
    x: Tensor, projection: Dense, *, may_split: bool = False, tile: tiles.Tile | None = None
) -> Tensor:
    """Project a few tokens into [parts, tokens, outputs]. Several parts are kept in float32."""
    num_tokens, (num_rows, num_columns) = len(x), projection.weight.shape
    card = runtime.hardware(x.device)
    tile = tile or tiles.choose_tile(num_tokens, projection.weight, card, may_split=may_split)
    dtype = torch.float32 if tile.num_parts > 1 else x.dtype
    out = x.new_empty(tile.num_parts, num_tokens, num_rows, dtype=dtype)
    launch(
        matmul_kernel,
        tile.grid(num_tokens, num_rows),
        out.device,
        TensorDescriptor.from_tensor(x.contiguous(), [tile.block_m, tile.block_k]),
        TensorDescriptor.from_tensor(projection.weight, [tile.block_n, tile.block_k]),
        *projection,
        out,
        num_tokens,
        num_rows,
        num_columns // tile.num_parts,
        **tile.constants(),
    )
    return out


def gated_matmul(x: Tensor, projection: Dense, *, rounds: bool = False) -> Tensor:
    num_tokens, (num_rows, num_columns) = len(x), projection.weight.shape
    card = runtime.hardware(x.device)
    tile = tiles.choose_tile(num_tokens, projection.weight, card, may_split=False)
    out = x.new_empty(num_tokens, num_rows // 2)
    launch(
        gated_matmul_kernel,
        tile.grid(num_tokens, num_rows),
        out.device,
        x.contiguous(),
        *projection,
        out,
        *out.shape,
        num_columns,
        ROUNDS=rounds,
        **tile.constants(),
    )
    return out


def wide_gated_matmul(x: Tensor, weight: Tensor) -> Tensor:
    """As `silu_multiply` of cuBLAS's product, without storing that."""
    tile, halves = tiles.WIDE, weight.unflatten(0, (2, -1))
    out = x.new_empty(len(x), halves.shape[1])
    launch(
        wide_gated_matmul_kernel,
        (runtime.hardware(x.device).num_sms,),
        out.device,
        TensorDescriptor.from_tensor(x.contiguous(), [tile.block_m, tile.block_k]),
        TensorDescriptor.from_tensor(halves, [2, tile.block_n // 2, tile.block_k]),
        TensorDescriptor.from_tensor(out, [tile.block_m, tile.block_n // 2]),
        len(x),
        *halves.shape[1:],
        **tile.constants(),
    )
    return out


def add_rms_norm(update: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    update, residual = update.contiguous(), residual.contiguous()
    num_tokens, width = residual.shape
    out, total = torch.empty_like(residual), torch.empty_like(residual)
    block = triton.next_power_of_2(width)
    tensors = update, residual, norm.weight, out, total
    launch(
        add_rms_norm_kernel,
        (num_tokens,),
        out.device,
        *tensors,
        norm.eps,
        NUM_PARTS=len(update),
        WIDTH=width,
        BLOCK=block,
        num_warps=num_warps(block),
    )
    return out, total


def silu_multiply(gate_up: Tensor) -> Tensor:
    num_tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(num_tokens, width)
    launch(
        silu_multiply_kernel,
        (num_tokens * triton.cdiv(width, SILU_BLOCK),),
        out.device,
        gate_up.contiguous(),
        out,
        WIDTH=width,
        BLOCK=SILU_BLOCK,
        num_warps=num_warps(SILU_BLOCK),
    )
    return out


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
    num_tokens, num_heads, head_dim = q.shape
    num_kv_heads = k.shape[1]
    out = q.new_empty(q.shape)
    num_blocks = sum(triton.cdiv(heads, ROPE_BLOCK_HEADS) for heads in (num_heads, num_kv_heads))
    block_half = triton.next_power_of_2(head_dim // 2)
    launch(
        rope_and_write_kv_kernel,
        (num_tokens, num_blocks),
        out.device,
        *((tensor, *tensor.stride()) for tensor in (q, k, v, k_cache, v_cache)),
        out,
        slots.contiguous(),
        rope.cos,
        rope.sin,
        *(rope.q_norm or (None, 0.0)),
        *(rope.k_norm or (None, 0.0)),
        _number_and_pointer(k_scale),
        _number_and_pointer(v_scale),
        NUM_HEADS=num_heads,
        NUM_KV_HEADS=num_kv_heads,
        HALF=head_dim // 2,
        BLOCK_SIZE=k_cache.shape[1],
        LIMIT=torch.finfo(k_cache.dtype).max if k_cache.dtype.itemsize == 1 else None,
        BLOCK_HEADS=ROPE_BLOCK_HEADS,
        BLOCK_HALF=block_half,
        num_warps=num_warps(ROPE_BLOCK_HEADS * block_half),
    )
    return out


def is_wide(x: Tensor, projection: Dense) -> bool:
    weight, bias = projection
    return bias is None and tiles.is_wide(len(x), weight, runtime.hardware(x.device))


def _is_skinny(x: Tensor, projection: Dense) -> bool:
    return tiles.is_skinny(len(x), projection.weight, runtime.hardware(x.device))


def launch(
    kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **constants: Any
) -> None:
    runtime.launch(kernel, grid, device, *args, PDL=runtime.hardware(device).has_pdl, **constants)


def num_warps(block: int) -> int:
    return min(max(block // ELEMENTS_PER_WARP, 1), 8)


def _number_and_pointer(scale: Scale) -> tuple[float | None, Tensor | None]:
    if scale is None or isinstance(scale, Tensor):
        return None, scale
    return float(scale), None
