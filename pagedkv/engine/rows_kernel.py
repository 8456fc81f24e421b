"""`rows.gather_inputs` as one Triton kernel."""

import triton
import triton.language as tl
from torch import Tensor

from pagedkv.engine.inputs import ModelInputs
from pagedkv.gpu import runtime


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
