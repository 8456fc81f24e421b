"""How split-KV divides a call among a card's programs, and which kernel they run."""

import functools
import math
from typing import Literal, NamedTuple

import triton

from pagedkv.attention.kernels.views import MAX_PACK
from pagedkv.attention.launch import hopper_mla, hopper_split
from pagedkv.attention.tiles.rules import DecodeTiles, HeadShape, padded
from pagedkv.gpu.runtime import Hardware

Kernel = Literal["portable", "hopper", "mla"]


class Division(NamedTuple):
    card: Hardware
    shape: HeadShape
    tiles: DecodeTiles
    kernel: Kernel
    queries: int  # that a slot holds, which is compiled in
    max_queries: int  # that fit a tile beside this pack
    rows: int  # of a program's tile
    pack: int  # KV heads in a program
    head_tiles: int  # programs that together cover all heads
    workers: int  # sets of head tiles that fill the card once
    is_lone: bool = False  # the batch is one row, which the kernels split without a schedule

    @property
    def costs(self) -> tuple[int, int]:
        """The `row_cost` and `min_keys` of the schedule, in keys that each bring a whole pack."""
        return max(1, self.tiles.row_cost // self.pack), max(1, self.tiles.min_keys // self.pack)


@functools.cache
def divide(
    card: Hardware,
    shape: HeadShape,
    tiles: DecodeTiles,
    kernel: Kernel,
    row_queries: tuple[int, int] = (1, 1),
) -> Division:
    """`row_queries` are the most that are compiled for, and the most that this call expects."""
    queries, expected = row_queries
    rows = padded(min(queries * shape.group_size, tiles.max_rows))
    if kernel == "hopper":
        rows = hopper_split.ROWS
        tiles = tiles._replace(programs_per_sm=1, row_cost=hopper_split.ROW_COST)
    heads = min(shape.group_size, rows // queries)
    pack = math.gcd(shape.num_kv_heads, tiles.pack, MAX_PACK.value)
    while pack > 1 and (heads < shape.group_size or pack * expected * heads > rows):
        pack //= 2
    max_queries = min(queries, rows // pack // heads)
    head_tiles = shape.num_kv_heads // pack * triton.cdiv(shape.group_size, heads)
    workers = max(1, card.num_sms * tiles.programs_per_sm // head_tiles)
    if kernel == "mla":  # its programs are wider, and each fills an SM
        workers = max(1, card.num_sms // hopper_mla.count_head_tiles(shape.num_heads))
    # Leaving a few SMs idle costs no bandwidth, and common batches then divide without remainder.
    if (power := 1 << workers.bit_length() - 1) >= 0.95 * workers:
        workers = power
    return Division(
        card, shape, tiles, kernel, queries, max_queries, rows, pack, head_tiles, workers
    )
