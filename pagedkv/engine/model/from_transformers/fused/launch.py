"""Launch the kernel behind `ops`."""

import triton
from torch import Tensor

from pagedkv.engine.layers import Norm
from pagedkv.engine.layers.fused import launch, num_warps
from pagedkv.engine.model.from_transformers.fused.kernel import rows_kernel

TILE = 1024  # values for each program, unless a norm's row has more


def rms_norm(x: Tensor, norm: Norm, gate: Tensor | None) -> Tensor:
    return _run(x, norm=norm, gate=gate, activation=None if gate is None else "silu")


def apply_gate(gate: Tensor, x: Tensor, activation: str) -> Tensor:
    return _run(x, gate=gate, activation=activation)


def rotate(x: Tensor, norm: Norm | None, cos: Tensor, sin: Tensor) -> Tensor:
    return _run(x, norm=norm, cos=cos, sin=sin)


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
    launch(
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
        num_warps=num_warps(block_rows * block),
    )
    return out


def _with_strides(x: Tensor) -> tuple[Tensor, int, int]:
    x = x.reshape(x.shape[:-2].numel(), *x.shape[-2:])
    x = x if x.stride(2) == 1 else x.contiguous()
    return x, x.stride(0), x.stride(1)
