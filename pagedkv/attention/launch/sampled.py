"""Host code that turns a checked call into launches of the kernels."""

from typing import Any

import torch
import triton

from pagedkv.attention.call import Call, Sampling
from pagedkv.attention.kernels.sampled.flash import flash_kernel, join_kernel
from pagedkv.attention.kernels.sampled.prop import STRIP, Distribution, draw_kernel, weigh_kernel
from pagedkv.attention.kernels.views import Partials
from pagedkv.attention.launch import arguments
from pagedkv.attention.tiles import sampled as tiles
from pagedkv.attention.tiles.rules import padded
from pagedkv.attention.tiles.sampled import Tiles, flash_tile
from pagedkv.gpu import runtime
from pagedkv.gpu.runtime import Hardware


def decode(call: Call, sampling: Sampling) -> None:
    card, shape = runtime.hardware(call.q.device), arguments.head_shape(call)
    if sampling.method == "prop":
        _prop(call, sampling, card, tiles.prop_rule(card, shape))
    else:
        _flash(call, sampling, card, tiles.flash_rule(card, shape, flash_tile(call)))


def _prop(call: Call, sampling: Sampling, card: Hardware, chosen: Tiles) -> None:
    device, (batch_size, num_heads, _) = call.q.device, call.q.shape
    layout = arguments.layout(call, chosen.rows, chosen.keys, transposed=chosen.transposed)
    head_tiles, workers = _head_tiles_and_workers(call, card, chosen)
    max_strips = triton.cdiv(_most_keys(call), chosen.keys) * chosen.keys // STRIP.value
    distribution = Distribution(
        call.q.new_empty(batch_size, num_heads, max_strips, dtype=torch.float32),
        call.q.new_empty(batch_size, num_heads, max_strips, STRIP.value, dtype=torch.float16),
    )
    qkv = arguments.qkv(call)
    common = (distribution, max_strips, *_keys(call), *_lengths(call, sampling))
    runtime.launch(
        weigh_kernel, (head_tiles * workers,), device, qkv, *common,
        L=layout, PDL=card.has_pdl, num_stages=arguments.stages(chosen.stages, call),
    )  # fmt: skip
    runtime.launch(
        draw_kernel, (batch_size, num_heads), device,
        qkv, arguments.results(call), *common, *_draws(sampling),
        L=layout, SAMPLES=tiles.samples_at_a_time(call.v_cache.shape[3]), PDL=card.has_pdl,
        num_stages=1,
    )  # fmt: skip


def _flash(call: Call, sampling: Sampling, card: Hardware, chosen: Tiles) -> None:
    device, (batch_size, num_heads, _) = call.q.device, call.q.shape
    layout = arguments.layout(call, chosen.rows, chosen.keys)
    head_tiles, workers = _head_tiles_and_workers(call, card, chosen)
    slots = (batch_size + workers, num_heads)
    partials = Partials(
        call.q.new_empty(*slots, padded(call.v_cache.shape[3]), dtype=torch.float32),
        call.q.new_empty(*slots, dtype=torch.float32),
    )
    lengths = _lengths(call, sampling)
    limit = {} if chosen.max_registers is None else {"maxnreg": chosen.max_registers}
    runtime.launch(
        flash_kernel, (head_tiles * workers,), device,
        arguments.qkv(call), partials, *_keys(call), *lengths, *_draws(sampling),
        L=layout, PDL=card.has_pdl, num_stages=chosen.stages, **limit,
    )  # fmt: skip
    runtime.launch(
        join_kernel, (batch_size, num_heads), device,
        partials, arguments.results(call), workers, *lengths,
        L=layout, PDL=card.has_pdl, num_stages=1,
    )  # fmt: skip


def _head_tiles_and_workers(call: Call, card: Hardware, chosen: Tiles) -> tuple[int, int]:
    num_kv_heads = call.k_cache.shape[2]
    head_tiles = num_kv_heads * triton.cdiv(call.q.shape[1] // num_kv_heads, chosen.rows)
    return head_tiles, max(1, card.num_sms * chosen.programs_per_sm // head_tiles)


def _most_keys(call: Call) -> int:
    return min(call.window or call.capacity, call.capacity)


def _keys(call: Call) -> tuple[Any, ...]:
    return arguments.scaling(call), call.block_tables, arguments.table_stride(call)


def _lengths(call: Call, sampling: Sampling) -> tuple[Any, ...]:
    return call.seq_lens, call.batch_size, call.capacity, _most_keys(call), sampling.min_length


def _draws(sampling: Sampling) -> tuple[Any, ...]:
    return sampling.seeds, sampling.seeds.stride(0), sampling.layer, sampling.num_samples
