"""`rows.gather_inputs`, `append_tokens` and `settle_lengths`, each as one Triton kernel."""

import triton
import triton.language as tl
from torch import Tensor

from pagedkv.engine.inputs import ModelInputs
from pagedkv.gpu import runtime
from pagedkv.gpu.pdl import wait_for_predecessor

ENTRY_TILE = 256


def gather_inputs(tokens: Tensor, blocks: Tensor, batch: ModelInputs, block_size: int) -> None:
    """Table entries past a sequence's last block are left as they were."""
    runtime.launch(
        _gather_inputs,
        (len(batch.rows),),
        tokens.device,
        tokens,
        blocks,
        batch.rows,
        batch.seq_lens,
        batch.query_starts,
        batch.token_ids,
        batch.positions,
        batch.slots,
        batch.block_tables,
        len(batch.token_ids),
        tokens.stride(0),
        blocks.stride(0),
        BLOCK_SIZE=block_size,
        TILE=512,
    )


@triton.jit(do_not_specialize=["num_padded_tokens", "max_model_len", "max_blocks"])
def _gather_inputs(
    tokens: tl.tensor,
    blocks: tl.tensor,
    rows: tl.tensor,
    seq_lens: tl.tensor,
    query_starts: tl.tensor,
    token_ids: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    block_tables: tl.tensor,
    num_padded_tokens: int,
    max_model_len: int,
    max_blocks: int,
    BLOCK_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One program for each entry. The last also writes the padding tokens."""
    entry = tl.program_id(0)
    row = tl.load(rows + entry)
    seq_len = tl.load(seq_lens + entry)
    begin = tl.load(query_starts + entry)
    end = tl.load(query_starts + entry + 1)
    row_blocks = blocks + row * max_blocks

    stop = tl.where(entry == tl.num_programs(0) - 1, num_padded_tokens, end)
    while begin < stop:
        index = begin + tl.arange(0, TILE)
        is_real = index < end
        position = tl.where(is_real, seq_len - end + index, 0)
        token = tl.load(tokens + row * max_model_len + position, mask=is_real, other=0)
        block = tl.load(row_blocks + position // BLOCK_SIZE, mask=is_real, other=0)
        slot = block.to(tl.int64) * BLOCK_SIZE + position % BLOCK_SIZE
        tl.store(token_ids + index, token, mask=index < stop)
        tl.store(positions + index, position, mask=index < stop)
        tl.store(slots + index, tl.where(is_real, slot, -1), mask=index < stop)
        begin += TILE

    num_blocks = tl.cdiv(seq_len, BLOCK_SIZE)
    first = 0
    while first < num_blocks:
        column = first + tl.arange(0, TILE)
        table = tl.load(row_blocks + column, mask=column < num_blocks)
        tl.store(block_tables + entry * max_blocks + column, table, mask=column < num_blocks)
        first += TILE


def append_tokens(cells: Tensor, sample_cells: Tensor, tokens: Tensor) -> None:
    grid, has_pdl = (triton.cdiv(len(tokens), ENTRY_TILE),), runtime.hardware(cells.device).has_pdl
    arguments = cells, sample_cells, tokens, len(tokens)
    runtime.launch(_append_tokens, grid, cells.device, *arguments, TILE=ENTRY_TILE, PDL=has_pdl)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["sample_cells", "tokens"])
def _append_tokens(
    cells: tl.tensor,
    sample_cells: tl.tensor,
    tokens: tl.tensor,
    count: int,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    entry = tl.program_id(0) * TILE + tl.arange(0, TILE)
    wait_for_predecessor(PDL)
    cell, token = (
        tl.load(sample_cells + entry, entry < count),
        tl.load(tokens + entry, entry < count),
    )
    tl.store(cells + cell, token, entry < count)


def settle_lengths(entries: Tensor, lengths: Tensor, max_model_len: int) -> None:
    runtime.launch(
        _settle_lengths,
        (triton.cdiv(len(lengths), ENTRY_TILE),),
        entries.device,
        entries,
        entries.stride(0),
        lengths,
        lengths.stride(0),
        len(lengths),
        max_model_len,
        TILE=ENTRY_TILE,
    )


@triton.jit
def _settle_lengths(
    entries: tl.tensor,
    field_stride: int,
    lengths: tl.tensor,
    length_stride: int,
    num_rows: int,
    max_model_len: int,
    TILE: tl.constexpr,
) -> None:
    entry = tl.program_id(0) * TILE + tl.arange(0, TILE)
    rows = entries + entry
    seq_lens, query_starts = rows + field_stride, rows + 2 * field_stride
    sample_rows, sample_cells = rows + 3 * field_stride, rows + 5 * field_stride
    decode_lens = rows + 6 * field_stride

    decodes = tl.load(decode_lens, mask=entry < num_rows, other=0) > 0
    row = tl.load(rows, mask=decodes, other=0)
    length = tl.load(lengths + row * length_stride, mask=decodes)
    num_queries = tl.load(query_starts + 1, mask=decodes) - tl.load(query_starts, mask=decodes)
    samples = tl.load(sample_rows, mask=decodes, other=-1) >= 0
    tl.store(seq_lens, length + num_queries - 1, mask=decodes)
    tl.store(sample_cells, row * max_model_len + length, mask=samples)
    tl.store(decode_lens, length, mask=decodes)
