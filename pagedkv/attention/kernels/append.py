"""What comes before attention, each in one kernel. `append` and `packed` say what they do."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from pagedkv.attention.kernels.views import View, load_heads, locate, store_heads
from pagedkv.attention.kernels.write import copy_heads
from pagedkv.gpu.pdl import release_successor, wait_for_predecessor

SEARCH_CHUNK = tl.constexpr(256)


class Angles(NamedTuple):
    cos: Any  # [positions, HALF]
    sin: Any


@triton.jit(
    do_not_specialize=[
        "table_stride", "num_new", "num_queries", "num_blocks", "block_size", "capacity",
        "num_angles", "query_step",
    ],
    do_not_specialize_on_alignment=["tables", "seq_lens"],
)  # fmt: skip
def append_kernel(
    queries: tl.tuple,  # these three are pairs of views: (from, to)
    keys: tl.tuple,
    values: tl.tuple,
    angles: Angles,
    tables: tl.tensor,
    table_stride: tl.tensor,
    seq_lens: tl.tensor,
    new_lens: tl.tensor,
    num_new: tl.tensor,
    num_queries: tl.tensor,
    num_blocks: tl.tensor,
    block_size: tl.tensor,
    capacity: tl.tensor,
    num_angles: tl.tensor,
    query_step: tl.tensor,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """For each token, a program for each tile of KV heads, then for each tile of query heads.

    HALF is 0 where nothing is rotated, and V_DIM is 0 where the values are part of the keys.
    """
    KV_TILES: tl.constexpr = (NUM_KV_HEADS + HEADS - 1) // HEADS
    wait_for_predecessor(PDL)
    release_successor(PDL)
    per_row, tile = tl.maximum(num_new, num_queries), tl.program_id(1)
    row, token = tl.program_id(0) // per_row, tl.program_id(0) % per_row
    seq_len = tl.load(seq_lens + row).to(tl.int32)
    if tile < KV_TILES:
        heads = tile * HEADS + tl.arange(0, HEADS)
        valid = heads < tl.where(token < num_new, NUM_KV_HEADS, 0)
        position = seq_len + token
        fits = (position >= 0) & (position < capacity) & (token < num_new)
        block, offset = row, position % block_size
        if tables is not None:
            entry = tables + row.to(tl.int64) * table_stride + position // block_size
            block = tl.load(entry, mask=fits, other=-1)
        fits &= (block >= 0) & (block < num_blocks)

        k_heads = locate(keys[0], row, token, heads)
        turn = (angles, position, num_angles)
        k = _load_rotated(keys[0], k_heads, valid, turn, K_DIM, HALF, INTERLEAVED)
        stored = heads < tl.where(fits, NUM_KV_HEADS, 0)
        if V_DIM > 0:
            copy_heads(values, (row, token, heads), (block, offset, heads), stored, V_DIM)
        store_heads(keys[1], locate(keys[1], block, offset, heads), stored, k, K_DIM)
        if (tile == 0) & (token == tl.maximum(num_new - 1, 0)):
            tl.store(new_lens + row, tl.where(fits | (num_new == 0), seq_len + num_new, 0))
    elif HALF > 0:
        heads = (tile - KV_TILES) * HEADS + tl.arange(0, HEADS)
        valid = heads < tl.where(token < num_queries, NUM_HEADS, 0)
        q_heads = locate(queries[0], row, token, heads)
        query_turn = (angles, seq_len + token * query_step, num_angles)
        q = _load_rotated(queries[0], q_heads, valid, query_turn, K_DIM, HALF, INTERLEAVED)
        store_heads(queries[1], locate(queries[1], row, token, heads), valid, q, K_DIM)


@triton.jit(
    do_not_specialize=["batch_size", "width", "num_keys"],
    do_not_specialize_on_alignment=["key_starts"],
)
def fill_pages_kernel(
    keys: tl.tuple,  # these two are pairs of views: (from, to)
    values: tl.tuple,
    key_starts: tl.tensor,
    tables: tl.tensor,
    seq_lens: tl.tensor,
    batch_size: tl.tensor,
    width: tl.tensor,
    num_keys: tl.tensor,
    NUM_HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program for each page and head, which first finds the row that owns the page."""
    wait_for_predecessor(PDL)
    release_successor(PDL)
    page, head = tl.program_id(0) // NUM_HEADS, tl.program_id(0) % NUM_HEADS
    row = -1
    for first in range(0, batch_size, SEARCH_CHUNK):
        rows = first + tl.arange(0, SEARCH_CHUNK)
        first_pages = _load_start(key_starts, rows, batch_size, num_keys) // PAGE_SIZE + rows
        row += tl.sum(((first_pages <= page) & (rows < batch_size)).to(tl.int32))
    row = tl.maximum(row, 0)
    start = _load_start(key_starts, row, batch_size, num_keys)
    end = _load_start(key_starts, row + 1, batch_size, num_keys)
    column = page - (start // PAGE_SIZE + row)
    if (column >= 0) & (column < width):
        if head == 0:
            tl.store(tables + row.to(tl.int64) * width + column, page)
            tl.store(seq_lens + row, end - start, mask=column == 0)
        for part in tl.static_range(PAGE_SIZE // TOKENS):
            offsets = part * TOKENS + tl.arange(0, TOKENS)
            tokens = start + column * PAGE_SIZE + offsets
            copy_heads(keys, (0, tokens, head), (page, offsets, head), tokens < end, K_DIM)
            copy_heads(values, (0, tokens, head), (page, offsets, head), tokens < end, V_DIM)


@triton.jit
def _load_start(
    key_starts: tl.tensor, rows: tl.tensor, batch_size: tl.tensor, num_keys: tl.tensor
) -> tl.tensor:
    starts = tl.load(key_starts + rows, mask=rows <= batch_size, other=0)
    return tl.minimum(tl.maximum(starts, 0), num_keys).to(tl.int32)


@triton.jit
def _load_rotated(
    view: View,
    heads: tl.tensor,
    valid: tl.tensor,
    turn: tl.tuple,
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """Each element is mixed with its partner. `turn` is (angles, position, number of positions)."""
    SIZE: tl.constexpr = triton.next_power_of_2(HEAD_DIM)
    data = load_heads(view, heads, valid, 0, SIZE, HEAD_DIM)
    if HALF > 0:
        dims = tl.arange(0, SIZE)[None, :]
        if INTERLEAVED:
            pair, is_first, distance = dims // 2, dims % 2 == 0, 1
        else:
            pair, is_first, distance = dims % HALF, dims < HALF, HALF
        turns = valid[:, None] & (dims < 2 * HALF)
        partners = (dims + tl.where(is_first, distance, -distance)).to(tl.int64)
        partner = tl.load(heads[:, None] + partners * view.dim, mask=turns, other=0.0)
        angle = tl.minimum(tl.maximum(turn[1], 0), turn[2] - 1).to(tl.int64) * HALF + pair
        angle = tl.broadcast_to(angle, turns.shape)
        cos = tl.load(turn[0].cos + angle, mask=turns, other=1.0).to(tl.float32)
        sin = tl.load(turn[0].sin + angle, mask=turns, other=0.0).to(tl.float32)
        data = data.to(tl.float32) * cos + partner.to(tl.float32) * tl.where(is_first, -sin, sin)
    return data
