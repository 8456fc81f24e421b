"""Which calls the Hopper prefill kernel serves, and its launch."""

import math
from typing import Any

import torch

from pagedkv.attention.call import Call
from pagedkv.attention.kernels.hopper.config import ROWS, Config
from pagedkv.gpu import runtime

__all__ = ["run", "supports"]

_MAX_HEAD_DIM = 256
_FAR = 1 << 29  # further than any key from any query, yet three of these add up within an int32
_VECTOR = 8  # 16-bit values in the 16 bytes to which TMA and our stores need alignment
_SLAB = 64  # and in one 128-byte swizzle, the widest that one TMA copy moves
_MERGERS = 4  # programs that merge, for each part
_MIN_PIECE = 8  # rows after which the swizzle of shared memory repeats


def supports(call: Call) -> bool:
    """Whether `run` can serve this call, on a Hopper card."""
    tensors = (call.q, call.k_cache, call.v_cache, call.out)
    return (
        call.q.dtype in (torch.float16, torch.bfloat16)
        and all(tensor.dtype == call.q.dtype and _is_tileable(tensor) for tensor in tensors)
        and call.scale > 0
        and all(x is None for x in (call.k_scale, call.v_scale, call.sinks, call.alibi_slopes))
        and (call.query_starts is None) == (call.seq_lens is None)
        and call.capacity + call.q.shape[-3] + abs(call.query_offset or 0) < _FAR
        and (call.block_tables is None or call.k_cache.shape[1] % _MIN_PIECE == 0)
    )


def run(call: Call, *, min_queries: int) -> None:
    """Attend for the rows that have at least `min_queries` queries, and touch no other's output."""
    from pagedkv.attention.kernels.hopper.kernel import hopper_prefill
    from pagedkv.attention.kernels.hopper.plan import MIN_SPLIT_KEYS
    from pagedkv.attention.kernels.hopper.results import merge_parts

    device, config = call.q.device, _configure(call)
    card = runtime.hardware(device)
    max_keys = min(call.capacity, (_window(call) or _FAR) + config.queries)
    plan = _plan(call, config, max(min_queries, 1), max_keys)
    results = _results(call, config, card.num_sms)
    runtime.launch(
        hopper_prefill, (card.num_sms,), device,
        plan,
        _describe(_by_rows(call, call.q), config.queries, config.pack),
        _describe(call.k_cache, config.piece, 1),
        _describe(call.v_cache, config.piece, 1),
        call.block_tables, 0 if call.block_tables is None else call.block_tables.stride(0),
        *results,
        float(call.scale), None if call.soft_cap is None else float(call.soft_cap), _window(call),
        DENSE=call.query_starts is None, CONFIG=config, PDL=card.has_pdl,
        num_warps=4, maxnreg=168,  # a third of the registers for each warpgroup, until they trade
    )  # fmt: skip
    # An empty grid runs nothing but does compile, which a wider table then need not wait for.
    grid = (card.num_sms, _MERGERS if max_keys >= MIN_SPLIT_KEYS.value else 0)
    runtime.launch(merge_parts, grid, device, plan, *results, CONFIG=config, PDL=card.has_pdl)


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


def _window(call: Call) -> int | None:
    """How many keys a query sees, counting back from the last that it can reach."""
    return None if call.window is None else min(call.window, _FAR) + _reach(call)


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
        q_stages=1 if wide else 2,
    )


def _pad(dim: int) -> int:
    return max(1 << (dim - 1).bit_length(), _SLAB)


def _plan(call: Call, config: Config, min_queries: int, max_keys: int) -> torch.Tensor:
    """Queue the kernel that numbers the work items."""
    from pagedkv.attention.kernels.hopper.plan import PLAN_ROWS, RECORD, plan_prefill

    device, size = call.q.device, call.batch_size
    card = runtime.hardware(device)
    plan = torch.empty((1 + size, RECORD.value), dtype=torch.int32, device=device)
    runtime.launch(
        plan_prefill, (size // PLAN_ROWS.value + 1,), device,
        plan, size, call.query_starts, call.seq_lens, call.q.shape[-3], call.capacity,
        min_queries, call.query_offset, _reach(call), max_keys,
        QUERIES=config.queries, PACKS=config.packs, PROGRAMS=card.num_sms, PDL=card.has_pdl,
    )  # fmt: skip
    return plan


def _results(call: Call, config: Config, num_slots: int) -> tuple[object, ...]:
    """The arguments that say where results go, with new slots for those of parts."""
    part_outs = call.q.new_empty((num_slots, ROWS, config.v_head_dim), dtype=torch.float32)
    part_lses = part_outs.new_empty((num_slots, ROWS))
    # Counted in vectors, so that the compiler knows their alignment without specialising on them.
    out_strides = [stride // _VECTOR for stride in _row_strides(_by_rows(call, call.out))]
    lse_strides = [0, 0, 0] if call.lse is None else _row_strides(_by_rows(call, call.lse))
    return part_outs, part_lses, call.out, *out_strides, call.lse, *lse_strides


def _by_rows(call: Call, tensor: torch.Tensor) -> torch.Tensor:
    """A view that starts [batch, tokens, heads], where a ragged batch has size 1."""
    return tensor if call.query_starts is None else tensor[None]


def _describe(tensor: torch.Tensor, tokens: int, heads: int) -> Any:
    """A TMA descriptor of [batch or blocks, tokens, heads, dim], which copies this many of each."""
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    strides = [stride or _VECTOR for stride in _row_strides(tensor)]
    layout = NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=4)
    return TensorDescriptor(
        tensor, list(tensor.shape), [*strides, 1], [1, tokens, heads, _SLAB], layout
    )


def _row_strides(tensor: torch.Tensor) -> list[int]:
    """The first three strides, with 0 for an axis of size 1, whose own may be anything."""
    return [0 if tensor.shape[axis] == 1 else tensor.stride(axis) for axis in range(3)]
