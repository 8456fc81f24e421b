"""The launch settings of stacked attention, and the estimates that decide where it pays."""

import functools
from typing import NamedTuple

import torch

from pagedkv.attention import tiles
from pagedkv.attention.runtime import Hardware
from pagedkv.attention.tiles import HeadShape

MAX_ROWS = 2048  # the search compares all pairs of rows, so a larger batch is not searched
MIN_GAIN_BYTES = 48 << 20  # a second stage has to start, and repeated reads partly hit L2 anyway
STACK_COST = 256  # what starting a stack takes, in keys
MIN_KEYS = 128  # of a worker's share


class StackTiles(NamedTuple):
    """The settings of the stack kernel and of its reduce."""

    rows: int  # (member, head) pairs in a tile
    keys: int
    warps: int
    stages: int
    programs_per_sm: int = 1
    narrow: tuple[int, int, bool] | None = None  # rows, keys and transposition for small stacks
    prefetch: int = 0
    registers: int | None = None  # the most for a thread
    reduce_tile: int = 1024
    reduce_programs_per_sm: int = 16


@functools.cache
def stack_tiles(card: Hardware, shape: HeadShape) -> StackTiles:
    """A stack is a prefill tile whose queries come from several rows."""
    return StackTiles(*tiles.prefill_rule(card, shape))


def pass_cost(shape: HeadShape) -> float:
    """The time that a stack takes over some keys, if one row alone takes 1."""
    if shape.dtype == torch.float32:  # no tensor cores, so time grows with the tile
        return 2.5
    return 2.5 if shape.kv_dtype.itemsize == 1 else 1.25


def min_gain(shape: HeadShape) -> int:
    """The keys that all stacks together must save."""
    return MIN_GAIN_BYTES // (shape.bytes_per_key * shape.num_kv_heads)
