"""Which calls the Hopper prefill kernel serves, and its launch."""

import functools
import math
from typing import Any

import torch

from pagedkv.attention import runtime
from pagedkv.attention.call import Call
from pagedkv.attention.hopper.config import SLAB, Config

__all__ = ["run", "supports"]

_TRITON_SERIES = "3.6."  # Gluon is experimental and changes with each release
_MAX_HEAD_DIM = 256
_FAR = 1 << 29  # further than any key from any query, yet three of these add up within an int32
_VECTOR = 8  # 16-bit values in the 16 bytes to which TMA and our stores need alignment
_MIN_PIECE = 8  # rows after which the swizzle of shared memory repeats


def is_available(device: torch.device) -> bool:
    """Whether the kernel runs on this device, with the installed Triton."""
    return runtime.hardware(device).capability == 90 and _has_gluon()


def supports(call: Call) -> bool:
    """Whether `run` can serve this call."""
    tensors = (call.q, call.k_cache, call.v_cache, call.out)
    return (
        is_available(call.q.device)
        and call.q.dtype in (torch.float16, torch.bfloat16)
        and all(tensor.dtype == call.q.dtype and _is_tileable(tensor) for tensor in tensors)
        and call.scale > 0
        and call.k_scale is None
        and call.v_scale is None
        and (call.query_starts is None) == (call.seq_lens is None)
        and call.capacity + call.q.shape[-3] + abs(call.query_offset or 0) < _FAR
        and (call.block_tables is None or call.k_cache.shape[1] % _MIN_PIECE == 0)
    )


def run(call: Call, *, min_queries: int) -> None:
    """Attend for the rows that have at least `min_queries` queries, and touch no other's output."""
    from pagedkv.attention.hopper.kernel import hopper_prefill

    config = _configure(call)
    hardware = runtime.hardware(call.q.device)
    plan = _plan(call, config, max(min_queries, 1))
    dense = call.query_starts is None
    q, out = (call.q, call.out) if dense else (call.q[None], call.out[None])
    runtime.launch(
        hopper_prefill,
        (hardware.num_sms,),
        q.device,
        plan,
        _describe(q, 64 // config.pack, config.pack),
        _describe(call.k_cache, config.piece, 1),
        _describe(call.v_cache, config.piece, 1),
        call.block_tables,
        0 if call.block_tables is None else call.block_tables.stride(0),
        call.out,
        *(stride // _VECTOR for stride in _row_strides(out)),
        call.lse,
        *((0, 0, 0) if call.lse is None else _row_strides(call.lse if dense else call.lse[None])),
        float(call.scale),
        None if call.soft_cap is None else float(call.soft_cap),
        None if call.window is None else min(call.window, _FAR) + _reach(call),
        DENSE=dense,
        CONFIG=config,
        PDL=hardware.has_pdl,
        num_warps=4,
        maxnreg=512 // (config.consumers + 1) // 8 * 8,  # an equal share, until they trade
    )


@functools.cache
def _has_gluon() -> bool:
    import triton

    return triton.__version__.startswith(_TRITON_SERIES) and not triton.knobs.runtime.interpret


def _is_tileable(tensor: torch.Tensor) -> bool:
    *sizes, dim = tensor.shape
    *strides, last = tensor.stride()
    return (
        tensor.numel() > 0
        and dim <= _MAX_HEAD_DIM
        and dim % _VECTOR == 0
        and last == 1
        and tensor.data_ptr() % 16 == 0
        and all(n == 1 or (s > 0 and s % _VECTOR == 0) for n, s in zip(sizes, strides, strict=True))
    )


def _reach(call: Call) -> int:
    """How far past its own position a query sees."""
    return _FAR if call.reach is None else min(call.reach, _FAR)


def _configure(call: Call) -> Config:
    num_heads = call.q.shape[-2]
    group = num_heads // call.k_cache.shape[2]
    head_dim, v_head_dim = _pad(call.q.shape[-1]), _pad(call.v_cache.shape[-1])
    block_size = None if call.block_tables is None else call.k_cache.shape[1]
    wide = max(head_dim, v_head_dim) > 128
    keys = 64 if wide else 128
    return Config(
        num_heads=num_heads,
        group=group,
        pack=math.gcd(group, 64),
        head_dim=head_dim,
        v_head_dim=v_head_dim,
        out_dim=call.v_cache.shape[-1],
        block_size=block_size,
        keys=keys,
        piece=math.gcd(keys, block_size or keys),
        stages=2,
        q_stages=1 if wide else 2,
        q_in_registers=False,
    )


def _pad(dim: int) -> int:
    return max(1 << (dim - 1).bit_length(), SLAB)


def _plan(call: Call, config: Config, min_queries: int) -> torch.Tensor:
    """Queue the kernel that numbers the work items."""
    from pagedkv.attention.hopper.schedule import PLAN_ROWS, RECORD, plan_prefill

    batch = call.batch_size
    plan = torch.empty((1 + batch, RECORD.value), dtype=torch.int32, device=call.q.device)
    runtime.launch(
        plan_prefill,
        (batch // PLAN_ROWS.value + 1,),
        plan.device,
        plan,
        batch,
        call.query_starts,
        call.seq_lens,
        call.q.shape[-3],
        call.k_cache.shape[1],
        min_queries,
        call.query_offset,
        _reach(call),
        QUERIES=config.queries,
        PACKS=config.num_heads // config.pack,
        PDL=runtime.hardware(plan.device).has_pdl,
    )
    return plan


def _describe(tensor: torch.Tensor, tokens: int, heads: int) -> Any:
    """A TMA descriptor of [batch or blocks, tokens, heads, dim], which copies this many of each."""
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    strides = [stride or _VECTOR for stride in _row_strides(tensor)]
    layout = NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=4)
    return TensorDescriptor(
        tensor, list(tensor.shape), [*strides, 1], [1, tokens, heads, SLAB], layout
    )


def _row_strides(tensor: torch.Tensor) -> list[int]:
    """The first three strides, with 0 for an axis of size 1, whose own may be anything."""
    return [0 if tensor.shape[axis] == 1 else tensor.stride(axis) for axis in range(3)]
