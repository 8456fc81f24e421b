"""Launch settings. They depend on the card and the heads alone, so that no batch moves a draw."""

import functools
import math
from typing import NamedTuple

import torch

from pagedkv.attention.runtime import Hardware
from pagedkv.attention.tiles import HeadShape, _fixed_bytes, _stages, padded

RUN_BYTES = 512  # of neighbouring heads, which are read together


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
    strip: int = 16
    evict: str = ""


@functools.cache
def prop_rule(card: Hardware, shape: HeadShape) -> Tiles:
    """Two buffers of K, of about 64 KB where they fit, which keeps enough loads in flight."""
    exact = shape.dtype == torch.float32  # no tensor cores, so tiles cost registers
    rows = padded(min(shape.group_size, 16 if exact or shape.head_dim > 256 else 64))
    head_bytes = sum(shape.key_parts) * shape.dtype.itemsize  # fp8 is staged widened too
    pack = 1 if exact else math.gcd(shape.num_kv_heads, 4)
    while pack > 1 and (pack * shape.group_size > rows or pack * head_bytes > RUN_BYTES):
        pack //= 2
    room, key_bytes = card.shared_memory - pack * _fixed_bytes(shape, rows), pack * head_bytes
    keys = 32 if exact else 128
    while keys > 16 and 3 * keys * key_bytes > room:
        keys //= 2
    is_fp8 = shape.kv_dtype.itemsize == 1
    return Tiles(
        keys,
        rows,
        pack,
        transposed=card.capability == 90 and keys >= 64 and not (exact or is_fp8),
        warps=4,
        stages=_stages(card, min(2, room // (keys * key_bytes) - 1)),
        programs_per_sm=2 if is_fp8 or 6 * keys * key_bytes <= room else 1,
        second_tile=min(128, 16384 // padded(shape.v_head_dim)),
        second_warps=4,
    )


@functools.cache
def flash_rule(card: Hardware, shape: HeadShape, keys: int) -> Tiles:
    """A tile's values cannot be asked for before its scores are known, so programs take turns."""
    rows = min(1 << (shape.group_size - 1).bit_length(), 16)
    is_roomy = card.capability and 2 * keys * shape.bytes_per_key <= card.shared_memory
    programs = 3 if rows <= 4 and card.capability else 2
    return Tiles(
        keys, rows, 1, False, 4, 3 if is_roomy else 1, programs, 32, 4, 168 * (programs == 3)
    )
