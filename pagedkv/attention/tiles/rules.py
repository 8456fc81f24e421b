"""Launch settings: what they may depend on, and rules that choose them for any card."""

from typing import NamedTuple

import torch

from pagedkv.gpu.runtime import Hardware

SHORT_QUERIES = 8  # prefill rows with at most this many queries are split over keys
SHARE_BESIDE_PREFILL = 0.75  # of the SMs, for those rows, while longer ones run on the others
MANY_ROWS = 8
SMALL_BATCH_BYTES = 128 << 20
MAX_UNSPLIT_BYTES = 128 << 10  # of one KV head of a row


class HeadShape(NamedTuple):
    """What stays the same in every call of one model."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    v_head_dim: int
    dtype: torch.dtype
    kv_dtype: torch.dtype
    values_in_keys: bool = False

    @property
    def group_size(self) -> int:
        return self.num_heads // self.num_kv_heads

    @property
    def key_parts(self) -> tuple[int, int]:
        """Tiles are powers of two, so a head is cut in two where that pads less: 576 = 512 + 64."""
        whole = padded(self.head_dim)
        rest = padded(self.head_dim - whole // 2)
        return (whole, 0) if 2 * rest >= whole else (whole // 2, rest)

    @property
    def reuses_keys(self) -> bool:
        """Whether the first part of a key tile serves as the value tile."""
        return self.values_in_keys and padded(self.v_head_dim) == self.key_parts[0]

    @property
    def bytes_per_key(self) -> int:
        """Of one head's K and V in shared memory."""
        values = 0 if self.reuses_keys else padded(self.v_head_dim)
        return (sum(self.key_parts) + values) * self.kv_dtype.itemsize


class DecodeTiles(NamedTuple):
    """The settings of the split-KV kernel and of its reduce."""

    keys: int  # in a tile
    warps: int
    stages: int  # a block-table load takes half of them: 3 give one K/V buffer, 5 two, 7 three
    programs_per_sm: int = 1
    max_rows: int = 64  # of (query, head) pairs in one program
    transposed: bool = False  # keys, not queries, are the rows of both products
    min_keys: int = 64  # a split of fewer would cost more to merge than it saves
    num_splits: int | None = None  # None balances the load; 1 is a single pass with no reduce
    row_cost: int = 256  # what starting a row takes, in keys
    pack: int = 1  # the most KV heads in one program: 1, 2 or 4
    prefetch: int = 0  # keys asked of L2 while the kernel before is still running
    reduce_tile: int = 512  # elements
    reduce_warps: int = 1
    reduce_programs_per_sm: int = 16


class PrefillTiles(NamedTuple):
    """The settings of the portable prefill kernel."""

    rows: int  # (query, head) pairs in a tile
    keys: int
    warps: int
    stages: int


def power_of_two(count: int) -> int:
    """The smallest that is at least `count`. Triton has this too, but may not be installed."""
    return 1 << (count - 1).bit_length()


def padded(size: int) -> int:
    """The tile size that holds `size` elements: a power of two, and enough for a matrix product."""
    return max(16, power_of_two(size))


def decode_rule(
    card: Hardware, shape: HeadShape, queries: int = 1, batch_size: int = 8
) -> DecodeTiles:
    """Two K/V buffers of about 64 KB where they fit, which keeps enough loads in flight.

    The batch size steers only settings that need no new compilation. The default suits most.
    """
    exact = shape.dtype == torch.float32  # no tensor cores, so tiles cost registers
    max_rows = _max_decode_rows(card, shape)
    rows = padded(min(queries * shape.group_size, max_rows))
    room = card.shared_memory - _fixed_bytes(shape, rows)
    keys = 32 if exact else 128
    held = int(card.capability >= 90 and rows >= 64)  # an asynchronous product holds a buffer
    if not held:
        room -= 128 * rows + 3072  # the weights of a full tile, and its block ids
    while keys > 16 and (2 + held) * keys * _resident_bytes(shape) > room:
        keys //= 2
    buffers = min(2, room // (keys * _resident_bytes(shape)) - held)
    few_scores = shape.reuses_keys and rows == 32 and keys < 64  # too few to share among 8 warps
    chosen = DecodeTiles(
        keys,
        warps=8 if rows * padded(shape.v_head_dim) >= 8192 and not few_scores else 4,
        stages=_stages(card, buffers),
        max_rows=max_rows,
        min_keys=16 if shape.reuses_keys else 64,
        pack=_pack(shape, queries, batch_size),
        prefetch=max(32, 2 * keys),
    )
    if shape.reuses_keys:  # one KV head is cut into many parts, which makes the reduce's tiles tall
        chosen = chosen._replace(reduce_tile=2048, reduce_warps=4, reduce_programs_per_sm=4)
    return _refine_for_hopper(chosen, shape, queries) if card.capability == 90 else chosen


def may_prefer_hopper(shape: HeadShape) -> bool:
    """Whether decode ever takes the Hopper split kernel. Narrower heads lose by it."""
    return shape.head_dim == 128


def prefers_hopper(shape: HeadShape, batch_size: int, max_seq_len: int) -> bool:
    """That kernel starts a row sooner, and the portable one streams a little faster."""
    most_bytes = batch_size * max_seq_len * shape.num_kv_heads * shape.bytes_per_key
    is_small = batch_size > 1 and most_bytes <= SMALL_BATCH_BYTES
    return may_prefer_hopper(shape) and (batch_size > MANY_ROWS or is_small)


def keeps_rows_whole(card: Hardware, shape: HeadShape, batch_size: int, max_seq_len: int) -> bool:
    """Whether each KV head of each row can have an SM, and is done before a reduce would be."""
    fits = batch_size * shape.num_kv_heads <= card.num_sms
    return fits and max_seq_len * shape.bytes_per_key <= MAX_UNSPLIT_BYTES


def _pack(shape: HeadShape, queries: int, batch_size: int) -> int:
    """A larger pack makes fewer and longer items, but splits a row into more parts."""
    if shape.group_size == 1 or batch_size > 128:
        return 4
    if queries > 1:  # whose partial results are large
        return 2 if batch_size >= 32 else 1
    if shape.kv_dtype.itemsize == 1:
        return 2
    return 1 if batch_size == 1 else 2 if batch_size <= 32 else 4


def _max_decode_rows(card: Hardware, shape: HeadShape) -> int:
    """The accumulator must fit the registers, and the queries must leave room for keys."""
    if shape.dtype == torch.float32:
        return 16
    if shape.v_head_dim <= 256:
        return 64
    roomy = shape.reuses_keys and shape.kv_dtype.itemsize == 2 and card.shared_memory > 160_000
    return 32 if roomy else 16


def _refine_for_hopper(chosen: DecodeTiles, shape: HeadShape, queries: int) -> DecodeTiles:
    """Programs start while others still run, and would crowd some SMs and leave others empty if
    more than `programs_per_sm` fitted one. So each of these fills an SM's memory or registers."""
    pairs = queries * shape.group_size
    if pairs > chosen.max_rows == 32:  # MLA bound by arithmetic: Hopper's product takes 64 rows
        return chosen._replace(max_rows=64, keys=64, warps=8, stages=3)
    if min(pairs, chosen.max_rows) > 16 or shape.dtype == torch.float32:
        return chosen
    if shape.kv_dtype.itemsize == 1:
        return chosen._replace(programs_per_sm=2, prefetch=chosen.keys)
    if shape.bytes_per_key <= 256:
        return chosen._replace(stages=7, programs_per_sm=2)
    if shape.bytes_per_key <= 512:
        return chosen._replace(transposed=True)  # Hopper's own product, with one more buffer
    return chosen._replace(warps=8)


def prefill_rule(card: Hardware, shape: HeadShape) -> PrefillTiles:
    """The largest tile, except where another has measured faster."""
    chosen = largest_tile(card, shape)
    if card.capability != 90 or shape.kv_dtype.itemsize != 2:
        return chosen
    if shape.bytes_per_key <= 512 and chosen.rows == 128:
        # Several programs to an SM, so that one multiplies while another takes its softmax
        return chosen._replace(rows=128 if shape.bytes_per_key <= 256 else 64, warps=4)
    if shape.bytes_per_key <= 1024 and padded(shape.v_head_dim) == 256:
        return PrefillTiles(128, 64, warps=8, stages=3)
    return chosen


def invariant_rule(card: Hardware, shape: HeadShape) -> PrefillTiles:
    """One tile for decode and prefill alike, so no taller than one product of a warpgroup."""
    largest = largest_tile(card, shape)
    return largest._replace(rows=min(largest.rows, 64), warps=4)


def largest_tile(card: Hardware, shape: HeadShape) -> PrefillTiles:
    """The largest tile whose accumulator fits the registers, and whose buffers fit the card."""
    exact = shape.dtype == torch.float32
    rows = min(128, (4096 if exact else 16384) // padded(shape.v_head_dim))
    rows = max(16, min(rows, 32) if exact else rows)
    while rows > 16 and 2 * _fixed_bytes(shape, rows) > card.shared_memory:
        rows //= 2
    room = card.shared_memory - _fixed_bytes(shape, rows)
    keys = 32 if exact else 64
    while keys > 16 and 3 * keys * _resident_bytes(shape) > room:
        keys //= 2
    buffers = min(2, room // (keys * _resident_bytes(shape)) - 1)
    return PrefillTiles(rows, keys, 8 if rows == 128 else 4, _stages(card, buffers))


def _fixed_bytes(shape: HeadShape, rows: int) -> int:
    """Shared memory for the queries, a tile of weights, and reductions."""
    return rows * (sum(shape.key_parts) + 64) * shape.dtype.itemsize + 1024


def _resident_bytes(shape: HeadShape) -> int:
    """An fp8 tile is also staged in its widened form."""
    return shape.bytes_per_key * shape.dtype.itemsize // shape.kv_dtype.itemsize


def _stages(card: Hardware, buffers: int) -> int:
    if card.capability == 0:  # other makers' compilers stage through registers
        return max(1, buffers)
    return 2 * max(0, buffers) + 1
