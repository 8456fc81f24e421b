"""The launch settings of cascade attention, and the estimates that decide where it pays."""

import functools
from typing import NamedTuple

import torch

from pagedkv.attention.tiles import rules
from pagedkv.attention.tiles.rules import DecodeTiles, HeadShape, padded
from pagedkv.gpu.runtime import Hardware

MAX_ROWS = 2048  # the search compares all pairs of rows, so a larger batch is not searched
MIN_GAIN_BYTES = 48 << 20  # a second stage has to start, and repeated reads partly hit L2 anyway
CASCADE_COST = 256  # what starting a cascade takes, in keys
MEMBER_COST = 16  # and merging the result of one of its rows
MIN_KEYS = 128  # of a worker's share


class CascadeTiles(NamedTuple):
    """The settings of the cascade kernel, and of the merge of its results."""

    rows: int  # (member, head) pairs in a tile
    keys: int
    warps: int
    stages: int
    registers: int | None  # the most for a thread
    reduce_width: int  # elements of a row for one warp
    reduce_parts: int  # that it loads at once


@functools.cache
def cascade_tiles(card: Hardware, shape: HeadShape) -> CascadeTiles:
    """A cascade is a prefill tile whose queries come from several rows.

    `rows` must not depend on whether V lies in K, since a plan can only guess that.
    """
    chosen, v_tile = rules.largest_tile(card, shape), padded(shape.v_head_dim)
    # With all of an SM's registers, it could not start until the kernel before had left.
    registers = 184 if card.has_pdl and chosen.warps == 8 else None
    if card.capability == 90 and v_tile > 256 and shape.dtype != torch.float32:
        # Hopper's own product needs 64 rows.
        chosen = rules.PrefillTiles(64, 32 if shape.reuses_keys else 16, warps=8, stages=5)
    if shape.num_kv_heads < 4:  # many workers, so many parts
        return CascadeTiles(*chosen, registers, reduce_width=min(128, v_tile), reduce_parts=8)
    return CascadeTiles(*chosen, registers, reduce_width=min(256, 2 * v_tile), reduce_parts=4)


def split_tiles(chosen: DecodeTiles, batch_size: int) -> DecodeTiles:
    """Split-KV's settings beside cascades, which leave it short rows. Larger packs make fewer."""
    return chosen._replace(pack=4 if batch_size >= 64 else chosen.pack, num_splits=None)


def pass_cost(shape: HeadShape) -> float:
    """The time that a cascade takes over some keys, if one row alone takes 1."""
    if padded(shape.v_head_dim) > 256:
        return 4.0
    if shape.dtype == torch.float32 or shape.kv_dtype.itemsize == 1:
        return 2.5  # there is no tensor core for the one, and the other is read twice as fast
    return 1.25


def min_gain(shape: HeadShape) -> int:
    """The keys that all cascades together must save."""
    return max(1, MIN_GAIN_BYTES // (shape.bytes_per_key * shape.num_kv_heads))


def max_searched(shape: HeadShape, max_batch_size: int, max_keys: int) -> int:
    """The largest batch that a plan searches, or 0 if its rows see too few keys ever to gain.

    All smaller batches are searched too, so that a new size never needs another kernel.
    """
    rows = min(max_batch_size, MAX_ROWS)
    return rows if (rows - 1) * max_keys >= min_gain(shape) else 0
