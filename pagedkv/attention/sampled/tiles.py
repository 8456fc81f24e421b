"""Launch settings. They depend on the card and the heads alone, so that no batch moves a draw."""

import functools
import math
from typing import NamedTuple

import torch

from pagedkv.attention.runtime import Hardware
from pagedkv.attention.tiles import HeadShape, _fixed_bytes, _stages, padded


class Tiles(NamedTuple):
    """The settings of the pass over K, and of the kernel that follows it."""

    keys: int
    rows: int  # query heads in a program
    pack: int  # KV heads in a program
    transposed: bool  # keys, not queries, are the rows of the products
    warps: int
    stages: int
    programs_per_sm: int
    second_tile: int  # the samples that are drawn, or the parts that are merged, at a time
    second_warps: int
    registers: int = 0


@functools.cache
def prop_rule(card: Hardware, shape: HeadShape) -> Tiles:
    rows, key_bytes = _rows(shape), sum(shape.key_parts) * shape.dtype.itemsize
    exact = shape.dtype == torch.float32  # no tensor cores, so tiles cost registers
    pack = 1 if exact else math.gcd(shape.num_kv_heads, 4)
    while pack > 1 and (pack * shape.group_size > rows or pack * key_bytes > 1024):
        pack //= 2
    room = card.shared_memory - pack * _fixed_bytes(shape, rows)
    keys = 32 if exact else 64
    while keys > 16 and 2 * keys * pack * key_bytes > room:
        keys //= 2
    buffers = min(2, room // (keys * pack * key_bytes))
    samples = min(128, 16384 // padded(shape.v_head_dim))
    return Tiles(keys, rows, pack, False, 4, _stages(card, buffers), 1, samples, 8)


@functools.cache
def flash_rule(card: Hardware, shape: HeadShape, keys: int) -> Tiles:
    return Tiles(keys, 16, 1, False, 4, 1, 3, 16, 4)


def _rows(shape: HeadShape) -> int:
    narrow = shape.dtype == torch.float32 or shape.head_dim > 256
    return padded(min(shape.group_size, 16 if narrow else 64))
