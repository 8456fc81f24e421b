"""Launch the kernels behind `ops`."""

from collections.abc import Callable

import torch
import triton
from torch import Tensor

from pagedkv.engine.layers import Linear, Norm
from pagedkv.engine.model.from_transformers.fused.kernels.experts import (
    expert_matmul_kernel,
    sort_pairs_kernel,
)
from pagedkv.engine.model.from_transformers.fused.kernels.rows import rows_kernel
from pagedkv.gpu import runtime

TILE = 1024  # values for each program, unless a norm's row has more
VALUES_PER_WARP = 256
SORT_BLOCK = 2048
MAX_STAGES = 4


def rms_norm(x: Tensor, norm: Norm, gate: Tensor | None) -> Tensor:
    return _run(x, norm=norm, gate=gate, activation=None if gate is None else "silu")


def apply_gate(gate: Tensor, x: Tensor, activation: str) -> Tensor:
    return _run(x, gate=gate, activation=activation)


def rotate(x: Tensor, norm: Norm | None, cos: Tensor, sin: Tensor) -> Tensor:
    return _run(x, norm=norm, cos=cos, sin=sin)


def run_experts(
    x: Tensor,
    choices: Tensor,
    shares: Tensor,
    up: Linear,
    down: Linear,
    activate: Callable[[Tensor], Tensor] | None,
) -> Tensor:
    num_experts, num_pairs = len(up.weight), choices.numel()
    order, stops = (x.new_empty(size, dtype=torch.int32) for size in (num_pairs, num_experts))
    runtime.launch(
        sort_pairs_kernel,
        (num_experts,),
        x.device,
        choices.contiguous(),
        order,
        stops,
        num_pairs,
        EXPERTS=num_experts,
        BLOCK=SORT_BLOCK,
        PDL=runtime.hardware(x.device).has_pdl,
        num_warps=8,
    )
    inner = _expert_matmul(x, up, None, order, stops, gated=activate is None)
    inner = activate(inner) if activate else inner
    out = _expert_matmul(inner, down, shares.contiguous(), order, stops, gated=False)
    return out.view(*choices.shape, out.shape[1]).sum(1)


def _expert_matmul(
    x: Tensor, experts: Linear, shares: Tensor | None, order: Tensor, stops: Tensor, *, gated: bool
) -> Tensor:
    (num_experts, num_rows, num_columns), num_pairs = experts.weight.shape, len(order)
    out, card = x.new_empty(num_pairs, num_rows // (1 + gated)), runtime.hardware(x.device)
    # Room for twice an even share of the pairs, so that most experts' weights are read once.
    block_m = min(max(triton.next_power_of_2(2 * num_pairs // num_experts), 16), 128)
    block_n, block_k = (128, 64) if block_m == 128 else (64, 128)
    if x.dtype == torch.float32:  # which does not run on tensor cores
        block_m, block_n, block_k = 16, 32, 32
    stage_bytes = (block_m + block_n * (1 + gated)) * block_k * x.dtype.itemsize
    runtime.launch(
        expert_matmul_kernel,
        (triton.cdiv(out.shape[1], block_n), min(num_experts, num_pairs) + num_pairs // block_m),
        x.device,
        x.contiguous(),
        *experts,
        shares,
        out,
        order,
        stops,
        ROW_STRIDE=experts.weight.stride(1),
        COLUMN_STRIDE=experts.weight.stride(2),
        EXPERTS=num_experts,
        N=out.shape[1],
        K=num_columns,
        PAIRS_PER_ROW=num_pairs // max(len(x), 1),
        GATED=gated,
        BLOCK_EXPERTS=triton.next_power_of_2(num_experts),
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        PDL=card.has_pdl,
        num_warps=8 if block_n == 128 else 4,
        num_stages=min(card.shared_memory // stage_bytes, MAX_STAGES),
    )
    return out


def _run(
    x: Tensor,
    *,
    norm: Norm | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    gate: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    out = x.new_empty(x.shape)
    inner, width = x.shape[-2:]
    num_rows = x.numel() // width
    block = triton.next_power_of_2(width if norm else min(width, TILE))
    block_rows = max(TILE // block, 1)
    source = _with_strides(x)
    runtime.launch(
        rows_kernel,
        (triton.cdiv(num_rows, block_rows), triton.cdiv(width, block)),
        x.device,
        source,
        source if gate is None else _with_strides(gate),
        norm.weight if norm else None,
        cos,
        sin,
        out,
        norm.eps if norm else 0.0,
        num_rows,
        inner,
        WIDTH=width,
        HALF=0 if cos is None else cos.shape[1],
        ACTIVATION=activation,
        BLOCK_ROWS=block_rows,
        BLOCK=block,
        PDL=runtime.hardware(x.device).has_pdl,
        num_warps=min(block_rows * block // VALUES_PER_WARP, 8),
    )
    return out


def _with_strides(x: Tensor) -> tuple[Tensor, int, int]:
    x = x.reshape(x.shape[:-2].numel(), *x.shape[-2:])
    x = x if x.stride(2) == 1 else x.contiguous()
    return x, x.stride(0), x.stride(1)
