"""Which matrix products our kernels take from cuBLAS, and how they are cut up.

The rules come from timing the layers of Qwen3-0.6B and Qwen3-8B on an H100. Tiles depend on the
number of tokens only through the next power of two, so a warm-up can compile every choice.
"""

import math
from typing import NamedTuple

from torch import Tensor

from pagedkv.gpu.runtime import Hardware

MAX_TOKENS = 256
MAX_TOKENS_FOR_ANY_WEIGHT = 128
MAX_MULTIPLICATIONS = 5e9  # above this and MAX_TOKENS_FOR_ANY_WEIGHT, arithmetic is the limit
MAX_PARTS = 4
MAX_STAGES = 8
MIN_BLOCK_K = 64
MIN_STAGES = 5
MIN_STAGES_OF_THREE = 3  # for three programs on an SM, which gain more from longer reads


class Tile(NamedTuple):
    """One program's share of a product: tokens, rows of the weight, and columns per stage."""

    block_m: int
    block_n: int
    num_parts: int = 1  # programs that share the sum over columns
    block_k: int = MIN_BLOCK_K
    num_stages: int = 3

    def grid(self, num_tokens: int, num_rows: int) -> tuple[int, int, int]:
        return -(-num_tokens // self.block_m), -(-num_rows // self.block_n), self.num_parts

    def constants(self) -> dict[str, int]:
        return {
            "BLOCK_M": self.block_m,
            "BLOCK_N": self.block_n,
            "BLOCK_K": self.block_k,
            "num_stages": self.num_stages,
            "num_warps": 8 if self.block_n > 64 else 4,
        }


WIDE = Tile(block_m=128, block_n=256)
MIN_WIDE_TOKENS = 1024
MIN_WIDE_COLUMNS = 1024
MIN_WIDE_USE = 0.94  # of the SMs, over all waves of tiles; cuBLAS has a tile for any size


def is_wide(num_tokens: int, weight: Tensor, card: Hardware) -> bool:
    """Whether our gated product for many tokens beats cuBLAS's and a pass to gate it."""
    num_rows, num_columns = weight.shape
    waves = math.prod(WIDE.grid(num_tokens, num_rows)) / card.num_sms
    return (
        is_skinny(1, weight, card)
        and num_tokens >= MIN_WIDE_TOKENS
        and num_columns >= MIN_WIDE_COLUMNS
        and num_rows % WIDE.block_n == 0
        and waves >= MIN_WIDE_USE * math.ceil(waves)
    )


def is_skinny(num_tokens: int, weight: Tensor, card: Hardware) -> bool:
    """Whether our kernels are faster. Other cards and float32 are not measured, so they say no."""
    if card.capability != 90 or weight.dtype.itemsize != 2 or weight.shape[1] % MIN_BLOCK_K:
        return False
    return num_tokens > 0 and is_memory_bound(num_tokens, weight)


def is_memory_bound(num_tokens: int, weight: Tensor, most: float = MAX_MULTIPLICATIONS) -> bool:
    size = bucket(num_tokens)
    if size <= MAX_TOKENS_FOR_ANY_WEIGHT:
        return True
    return size <= MAX_TOKENS and size * weight.numel() <= most


def choose_tile(num_tokens: int, weight: Tensor, card: Hardware, *, may_split: bool) -> Tile:
    """Cut a product into about one program for each SM, and give each a deep pipeline."""
    num_rows, num_columns = weight.shape
    max_parts = math.gcd(MAX_PARTS, num_columns // MIN_BLOCK_K) if may_split else 1
    tile = cut(num_tokens, num_rows, card, max_parts)
    column_bytes = 2 * (tile.block_m + tile.block_n)
    size = shared_memory(tile, num_tokens, num_rows, card)
    stages = MIN_STAGES_OF_THREE if 3 * size <= card.shared_memory else MIN_STAGES
    return pipeline(tile, num_columns // tile.num_parts, size // column_bytes, (256, 128), stages)


def cut(num_tokens: int, num_rows: int, card: Hardware, max_parts: int) -> Tile:
    size = bucket(num_tokens)

    def waves(tile: Tile) -> float:
        return math.prod(tile.grid(size, num_rows)) / card.num_sms

    tile = Tile(block_m=min(size, 64), block_n=64)
    if size > 64 and waves(tile) > 1:
        tile = tile._replace(block_m=128)
    if size > 64 and waves(tile) > 1:
        tile = tile._replace(block_n=128)
    while waves(tile) <= 0.5 and tile.num_parts < max_parts:
        tile = tile._replace(num_parts=2 * tile.num_parts)
    while waves(tile) <= 0.5 and tile.block_m > 16:
        tile = tile._replace(block_m=tile.block_m // 2)
    return tile


def shared_memory(tile: Tile, num_tokens: int, num_rows: int, card: Hardware) -> int:
    """What each program may take, so that those of one SM fit together."""
    waves = math.prod(tile.grid(bucket(num_tokens), num_rows)) / card.num_sms
    return card.shared_memory // min(math.ceil(waves), 2 if tile.block_n > 64 else 3)


def pipeline(
    tile: Tile, span: int, room: int, wider: tuple[int, ...], least: int = MIN_STAGES
) -> Tile:
    """The widest stages of which `least` fit into `room` columns, and as many of them as fit."""
    fitting = (size for size in wider if span % size == 0 and least * size <= room)
    block_k = next(fitting, tile.block_k)
    return tile._replace(block_k=block_k, num_stages=min(room // block_k, MAX_STAGES))


def bucket(num_tokens: int) -> int:
    return max(1 << (num_tokens - 1).bit_length(), 16)
