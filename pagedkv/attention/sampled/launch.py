"""Host code that turns a checked call into launches of the kernels."""

from typing import Any

import torch
import triton

from pagedkv.attention import runtime
from pagedkv.attention.call import Call
from pagedkv.attention.kernels.views import Partials
from pagedkv.attention.launch import arguments
from pagedkv.attention.runtime import Hardware
from pagedkv.attention.sampled import tiles
from pagedkv.attention.sampled.kernels.flash import flash_kernel, join_kernel
from pagedkv.attention.sampled.kernels.prop import Distribution, draw_kernel, weigh_kernel
from pagedkv.attention.sampled.settings import Sampling, flash_tile
from pagedkv.attention.sampled.tiles import Tiles
from pagedkv.attention.tiles import HeadShape, padded


def decode(call: Call, sampling: Sampling) -> None:
    card, shape = runtime.hardware(call.q.device), arguments.head_shape(call)
    if sampling.method == "prop":
        _prop(call, sampling, card, shape)
    else:
        _flash(call, sampling, card, shape)


def _prop(call: Call, sampling: Sampling, card: Hardware, shape: HeadShape) -> None:
    chosen, device = tiles.prop_rule(card, shape), call.q.device
    layout = arguments.layout(call, chosen.rows, chosen.keys, transposed=chosen.transposed)
    lanes, workers = _lanes_and_workers(card, shape, chosen)
    batch_size, num_heads = call.batch_size, shape.num_heads
    max_strips = triton.cdiv(_most_keys(call), chosen.keys) * chosen.keys // chosen.strip
    distribution = Distribution(
        call.q.new_empty(batch_size, num_heads, max_strips, dtype=torch.float32),
        call.q.new_empty(batch_size, num_heads, max_strips, chosen.strip, dtype=torch.float16),
    )
    qkv = arguments.qkv(call)
    common = (distribution, max_strips, *_keys(call), *_lengths(call, sampling))
    runtime.launch(
        weigh_kernel, (lanes * workers,), device, qkv, *common,
        L=layout, PACK=chosen.pack, STRIP=chosen.strip, EVICT=chosen.evict, PDL=card.has_pdl,
        num_warps=chosen.warps, num_stages=arguments.stages(chosen.stages, call),
        **({"maxnreg": chosen.registers} if chosen.registers else {}),
    )  # fmt: skip
    runtime.launch(
        draw_kernel, (batch_size, num_heads), device,
        qkv, arguments.results(call), *common, *_draws(sampling),
        L=layout, STRIP=chosen.strip, SAMPLES=chosen.second_tile, PDL=card.has_pdl,
        num_warps=chosen.second_warps, num_stages=1,
    )  # fmt: skip


def _flash(call: Call, sampling: Sampling, card: Hardware, shape: HeadShape) -> None:
    chosen, device = tiles.flash_rule(card, shape, flash_tile(call)), call.q.device
    layout = arguments.layout(call, chosen.rows, chosen.keys, transposed=chosen.transposed)
    lanes, workers = _lanes_and_workers(card, shape, chosen)
    slots = (call.batch_size + workers, shape.num_heads)
    partials = Partials(
        call.q.new_empty(*slots, padded(shape.v_head_dim), dtype=torch.float32),
        call.q.new_empty(*slots, dtype=torch.float32),
    )
    lengths = _lengths(call, sampling)
    runtime.launch(
        flash_kernel, (lanes * workers,), device,
        arguments.qkv(call), partials, *_keys(call), *lengths, *_draws(sampling),
        L=layout, PDL=card.has_pdl, num_warps=chosen.warps, num_stages=chosen.stages,
        **({"maxnreg": chosen.registers} if chosen.registers else {}),
    )  # fmt: skip
    runtime.launch(
        join_kernel, (call.batch_size, shape.num_heads), device,
        partials, arguments.results(call), workers, *lengths,
        L=layout, PARTS=chosen.second_tile, PDL=card.has_pdl,
        num_warps=chosen.second_warps, num_stages=1,
    )  # fmt: skip


def _lanes_and_workers(card: Hardware, shape: HeadShape, chosen: Tiles) -> tuple[int, int]:
    packs = shape.num_kv_heads // chosen.pack
    lanes = packs * triton.cdiv(chosen.pack * shape.group_size, chosen.rows)
    return lanes, max(1, card.num_sms * chosen.programs_per_sm // lanes)


def _most_keys(call: Call) -> int:
    return min(call.window or call.capacity, call.capacity)


def _keys(call: Call) -> tuple[Any, ...]:
    return arguments.scaling(call), call.block_tables, arguments.table_stride(call)


def _lengths(call: Call, sampling: Sampling) -> tuple[Any, ...]:
    return call.seq_lens, call.batch_size, call.capacity, _most_keys(call), sampling.min_length


def _draws(sampling: Sampling) -> tuple[Any, ...]:
    return sampling.seeds, sampling.seeds.stride(0), sampling.layer, sampling.num_samples
