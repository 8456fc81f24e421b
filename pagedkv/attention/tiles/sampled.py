"""Sampled decode's settings. They depend on the card and heads alone, so no batch moves a draw."""

import functools
from typing import NamedTuple

import torch

from pagedkv.attention.call import Call
from pagedkv.attention.tiles.rules import HeadShape, _fixed_bytes, _stages, padded, power_of_two
from pagedkv.gpu.runtime import Hardware

SMALL_GROUP = 4  # query heads; padding so few to 16 rows would be most of a program's work

# The constants of the SplitMix64 generator, which both back ends use as a hash.
MIX_STEP = 0x9E3779B97F4A7C15
MIX_FIRST = 0xBF58476D1CE4E5B9
MIX_SECOND = 0x94D049BB133111EB


class Tiles(NamedTuple):
    """The settings of the pass over K."""

    keys: int
    rows: int  # query heads in a program
    stages: int
    programs_per_sm: int
    transposed: bool = False  # keys, not queries, are the rows of the product
    max_registers: int | None = None  # of a thread


@functools.cache
def prop_rule(card: Hardware, shape: HeadShape) -> Tiles:
    """Buffers of K that together fill an SM's memory, which keeps enough loads in flight."""
    exact = shape.dtype == torch.float32  # no tensor cores, so tiles cost registers
    is_fp8 = shape.kv_dtype.itemsize == 1
    key_bytes = sum(shape.key_parts) * shape.dtype.itemsize  # fp8 is also staged widened
    if card.capability == 90 and not exact and shape.group_size <= SMALL_GROUP and key_bytes <= 256:
        rows = power_of_two(shape.group_size)
        if is_fp8:
            return Tiles(128, rows, stages=5, programs_per_sm=4)
        return Tiles(256 if key_bytes <= 128 else 128, rows, 5, 3, transposed=True)

    rows = padded(min(shape.group_size, 16 if exact or shape.head_dim > 256 else 64))
    room = card.shared_memory - _fixed_bytes(shape, rows)
    keys = 32 if exact else 128
    while keys > 16 and 3 * keys * key_bytes > room:
        keys //= 2
    buffers = room // (keys * key_bytes)
    return Tiles(
        keys,
        rows,
        _stages(card, min(2, buffers - 1)),
        programs_per_sm=2 if is_fp8 or buffers >= 6 else 1,
        transposed=card.capability == 90 and keys >= 64 and not (exact or is_fp8),
    )


@functools.cache
def flash_rule(card: Hardware, shape: HeadShape, keys: int) -> Tiles:
    """Values cannot be asked for before their scores are known, so an SM's programs take turns."""
    if card.capability == 0:
        return Tiles(keys, rows=16, stages=1, programs_per_sm=2)
    rows = min(power_of_two(shape.group_size), 16)
    stages = 3 if 2 * keys * shape.bytes_per_key <= card.shared_memory else 1
    if card.capability == 90 and rows <= SMALL_GROUP and shape.kv_dtype.itemsize == 2:
        return Tiles(keys, rows, stages, programs_per_sm=3, max_registers=168)  # so that 3 fit
    return Tiles(keys, rows, stages, programs_per_sm=2)


def flash_tile(call: Call) -> int:
    """The keys in each of `flash`'s tiles. They steer the draws, so the card has no say."""
    head_dim = max(call.k_cache.shape[3], call.v_cache.shape[3])
    return max(16, min(128, 32768 // (padded(head_dim) * call.q.dtype.itemsize)))


def samples_at_a_time(v_head_dim: int) -> int:
    """As many of `prop`'s values as a program's registers hold."""
    return min(128, 16384 // padded(v_head_dim))
