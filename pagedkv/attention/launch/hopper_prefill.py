"""Which calls the Hopper prefill kernel serves, and its launch."""

import math
from typing import NamedTuple

import torch

from pagedkv.attention.call import Call
from pagedkv.attention.kernels.hopper.config import Config
from pagedkv.attention.launch import tma
from pagedkv.gpu import runtime

_MAX_HEAD_DIM = 512
_FAR = 1 << 29  # further than any key from any query, yet three of these add up within an int32
_MERGERS = 4  # programs that merge, for each part
_MIN_PIECE = 8  # rows after which the swizzle of shared memory repeats


class Plan(NamedTuple):
    records: torch.Tensor | None  # None gives each item of a decode call a program
    config: Config
    max_keys: int  # that one tile of queries can see; 0 if none is to be split
    overlaps: bool
    programs: int


def supports(call: Call) -> bool:
    """Whether `run` can serve this call, on a Hopper card."""
    tensors = (call.q, call.k_cache, call.v_cache, call.out)
    return (
        call.q.dtype in (torch.float16, torch.bfloat16)
        and all(tensor.dtype == call.q.dtype and tma.is_tileable(tensor) for tensor in tensors)
        and max(call.q.shape[-1], call.out.shape[-1]) <= _MAX_HEAD_DIM
        and call.scale > 0
        and call.k_scale is None
        and call.v_scale is None
        and (call.batch_invariant or (call.query_starts is None) == (call.seq_lens is None))
        and (not call.batch_invariant or all(map(tma.can_fence, (call.k_cache, call.v_cache))))
        and call.capacity + call.q.shape[-3] + abs(call.query_offset or 0) < _FAR
        and (call.block_tables is None or call.k_cache.shape[1] % _MIN_PIECE == 0)
    )


def run(call: Call, *, min_queries: int) -> None:
    """Attend for the rows that have at least `min_queries` queries, and touch no other's output."""
    attend(call, plan(call, min_queries))


def plan(
    call: Call,
    min_queries: int,
    *,
    overlaps: bool = False,
    config: Config | None = None,
    max_queries: int | None = None,
    programs: int | None = None,
) -> Plan:
    """Queue the kernel that numbers the work items.

    With `overlaps`, `attend` will not wait for the kernel before it. That one must have waited for
    its own predecessor before it lets another start, and must write nothing that `attend` reads.
    """
    from pagedkv.attention.kernels.hopper.plan import PLAN_ROWS, RECORD, plan_prefill

    device, size, config = call.q.device, call.batch_size, config or configure(call)
    card = runtime.hardware(device)
    programs = programs or card.num_sms
    max_keys = min(call.capacity, (_window(call) or _FAR) + config.queries)
    if config.invariant:
        max_keys = 0
    records = torch.empty((1 + size, RECORD.value), dtype=torch.int32, device=device)
    runtime.launch(
        plan_prefill, (size // PLAN_ROWS.value + 1,), device,
        records, size, call.query_starts, call.seq_lens, call.q.shape[-3], call.capacity,
        max(min_queries, 1), call.query_offset, _reach(call), max_keys,
        0 if overlaps else programs, max_queries,
        QUERIES=config.queries, PACKS=config.packs, PROGRAMS=card.num_sms, PDL=card.has_pdl,
    )  # fmt: skip
    return Plan(records, config, max_keys, overlaps, programs)


def attend(call: Call, planned: Plan) -> None:
    from pagedkv.attention.kernels.hopper.kernel import hopper_prefill
    from pagedkv.attention.kernels.hopper.plan import MIN_SPLIT_KEYS
    from pagedkv.attention.kernels.hopper.results import merge_parts

    records, config, max_keys, overlaps, programs = planned
    device, slopes = call.q.device, call.alibi_slopes
    card = runtime.hardware(device)
    results = _results(call, config, 1 if config.invariant else card.num_sms)
    caches = call.k_cache, call.v_cache
    describe = tma.describe_fenced if config.invariant else tma.describe
    k_steps, v_steps = (tma.fence_steps(x) if config.invariant else (None, None) for x in caches)
    runtime.launch(
        hopper_prefill, (programs,), device,
        records,
        tma.describe(_by_rows(call, call.q), config.queries, config.pack),
        *(describe(cache, config.piece) for cache in caches),
        call.block_tables, 0 if call.block_tables is None else call.block_tables.stride(0),
        *results,
        float(call.scale), None if call.soft_cap is None else float(call.soft_cap), _window(call),
        slopes, 0 if slopes is None else slopes.stride(0), _reach(call), int(overlaps),
        call.seq_lens if records is None else None, *k_steps, *v_steps,
        DENSE=call.seq_lens is None, CONFIG=config, PDL=card.has_pdl, num_warps=4,
        maxnreg=168 if config.consumers == 2 else None,  # a third each, until warpgroups trade
        enable_fp_fusion=not config.invariant,  # it may fuse otherwise in each copy of a step
    )  # fmt: skip
    if config.invariant:
        return
    # An empty grid runs nothing but does compile, which a wider table then need not wait for.
    grid = (card.num_sms, _MERGERS if max_keys >= MIN_SPLIT_KEYS.value else 0)
    runtime.launch(merge_parts, grid, device, records, *results, CONFIG=config, PDL=card.has_pdl)


def _reach(call: Call) -> int:
    """How far past its own position a query sees."""
    return _FAR if call.reach is None else min(call.reach, _FAR)


def _window(call: Call) -> int | None:
    """How many keys a query sees, counting back from the last that it can reach."""
    return None if call.window is None else min(call.window, _FAR) + _reach(call)


def configure(call: Call) -> Config:
    num_heads = call.q.shape[-2]
    group = num_heads // call.k_cache.shape[2]
    head_dim, v_head_dim = _pad(call.q.shape[-1]), _pad(call.v_cache.shape[-1])
    block_size = None if call.block_tables is None else call.k_cache.shape[1]
    widest = max(head_dim, v_head_dim, 128)
    keys = 128 * 128 // widest
    rows = 64 if widest == 512 else 128  # so that Q fits shared memory, and the output registers
    return Config(
        num_heads=num_heads,
        group=group,
        pack=math.gcd(group, 64),
        head_dim=head_dim,
        v_head_dim=max(v_head_dim, tma.SLAB * 128 // rows),
        out_dim=call.v_cache.shape[-1],
        block_size=block_size,
        keys=keys,
        piece=math.gcd(keys, block_size or keys),
        q_stages=2 if widest == 128 else 1,
        rows=rows,
        invariant=call.batch_invariant,
    )


def _pad(dim: int) -> int:
    return max(1 << (dim - 1).bit_length(), tma.SLAB)


def _results(call: Call, config: Config, num_slots: int) -> tuple[object, ...]:
    """The arguments that say where results go, with new slots for those of parts."""
    part_outs = call.q.new_empty((num_slots, config.rows, config.v_head_dim), dtype=torch.float32)
    part_lses = part_outs.new_empty((num_slots, config.rows))
    # Counted in vectors, so that the compiler knows their alignment without specialising on them.
    out_strides = [stride // tma.VECTOR for stride in tma.row_strides(_by_rows(call, call.out))]
    lse_strides = [0, 0, 0] if call.lse is None else tma.row_strides(_by_rows(call, call.lse))
    return part_outs, part_lses, call.out, *out_strides, call.lse, *lse_strides, call.sinks


def _by_rows(call: Call, tensor: torch.Tensor) -> torch.Tensor:
    """A view that starts [batch, tokens, heads], where a ragged batch has size 1."""
    return tensor if call.seq_lens is None else tensor[None]
