"""`batch_invariant`: one order of summing for each query, in decode and in prefill.

Tiles of keys lie at multiples of their size, and a row is never split over its keys. Which kernel
runs depends only on the card, the options, and the tensors' types and layout.
"""

import dataclasses
import math

import triton

from pagedkv.attention.call import Call
from pagedkv.attention.kernels.hopper.config import Config
from pagedkv.attention.kernels.invariant import SPARE_TILES, invariant_kernel
from pagedkv.attention.launch import arguments, hopper_prefill, prefill
from pagedkv.attention.tiles import rules
from pagedkv.gpu import runtime

_compiled: set[tuple[object, ...]] = set()


def attend(call: Call, *, hopper: bool) -> None:
    if call.query_starts is not None:
        prefill.clear_padding(call)
    if not hopper or not hopper_prefill.supports(call):
        _portable(call)
    elif call.seq_lens is None:
        hopper_prefill.run(call, min_queries=1)
    elif call.query_starts is None:
        _hopper_decode(call)
    else:
        _hopper_ragged(call)


def _hopper_decode(call: Call) -> None:
    """Items are worth sorting only if some must wait for an SM."""
    config = _for_few_queries(hopper_prefill.configure(call))
    num_items = call.batch_size * config.packs
    unplanned = hopper_prefill.Plan(None, config, 0, False, num_items)
    if (kind := arguments.compile_key(call)) not in _compiled:  # so that no later size compiles
        with runtime.compiling_only():
            hopper_prefill.attend(call, unplanned)
            hopper_prefill.attend(call, hopper_prefill.plan(call, 1, config=config))
        _compiled.add(kind)
    if num_items <= runtime.hardware(call.q.device).num_sms:
        hopper_prefill.attend(call, unplanned)
    else:
        hopper_prefill.attend(call, hopper_prefill.plan(call, 1, config=config))


def _hopper_ragged(call: Call) -> None:
    """Short rows wait for memory and long ones for arithmetic, so they run side by side."""
    config = _for_few_queries(hopper_prefill.configure(call))
    programs = round(runtime.hardware(call.q.device).num_sms * rules.SHARE_BESIDE_PREFILL)
    long = hopper_prefill.plan(call, config.queries + 1, overlaps=True)
    short = hopper_prefill.plan(
        call, 1, config=config, max_queries=config.queries, programs=programs
    )
    hopper_prefill.attend(call, short)
    hopper_prefill.attend(call, long)


def _for_few_queries(config: Config) -> Config:
    """The same arithmetic for each query, without a second consumer that would have none."""
    return dataclasses.replace(config, rows=64, consumers=1) if config.rows == 128 else config


def _portable(call: Call) -> None:
    card, shape = runtime.hardware(call.q.device), arguments.head_shape(call)
    tiles, group = rules.invariant_rule(card, shape), shape.group_size
    num_queries, seq_len = call.q.shape[1] if call.seq_lens is None else 1, call.k_cache.shape[1]
    offset = seq_len - num_queries if call.query_offset is None else call.query_offset
    if call.query_starts is None:
        latest_start = tiles.rows - math.gcd(group, tiles.rows)  # of a row, in its first tile
        tiles_per_row = triton.cdiv(latest_start + num_queries * group, tiles.rows)
        num_tiles, starts = call.batch_size * tiles_per_row, call.seq_lens
    else:
        tiles_per_row, starts = 0, call.query_starts
        num_tiles = len(call.q) * group // tiles.rows + SPARE_TILES.value * call.batch_size
    runtime.launch(
        invariant_kernel, (num_tiles * shape.num_kv_heads,), call.q.device,
        arguments.qkv(call), arguments.results(call), call.block_tables,
        arguments.table_stride(call), call.seq_lens, starts, call.batch_size, tiles_per_row,
        num_queries, seq_len, offset, arguments.scaling(call), call.window, call.reach,
        L=arguments.layout(call, tiles.rows, tiles.keys), PDL=card.has_pdl,
        num_warps=tiles.warps, num_stages=arguments.stages(tiles.stages, call),
        enable_fp_fusion=False,  # it may fuse otherwise in each copy of the loop's body
    )  # fmt: skip
