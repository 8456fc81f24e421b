"""Which keys a step's queries attend to, and chunked attention in terms of plain attention."""

from typing import NamedTuple

import torch
from torch import Tensor

from pagedkv.engine.inputs import ModelInputs, Shape


class Keys(NamedTuple):
    """The rows of a call of `paged_prefill`, and the leading ones as a call of `paged_decode`."""

    block_tables: Tensor
    seq_lens: Tensor
    query_starts: Tensor
    decode_tables: Tensor  # [entries, blocks]
    decode_lens: Tensor  # [entries]; 0 for a row that does not decode


def whole_sequences(batch: ModelInputs) -> Keys:
    tables = batch.block_tables
    return Keys(tables, batch.seq_lens, batch.query_starts, tables, batch.decode_lens)


def own_chunks(batch: ModelInputs, shape: Shape, chunk: int, block_size: int) -> Keys:
    """Cut the entries where a chunk ends. Each piece is a row whose keys begin with its chunk.

    Shapes are fixed and nothing syncs, so a CUDA graph can capture this. A decode is one piece,
    and decodes come first, so they keep their places. `block_size` must divide `chunk`::

        positions   0       chunk    2 * chunk
        an entry    | keys ... [ queries   ]
        two rows    | keys ... [ ]|[       ]
    """
    num_tokens, num_entries = shape.num_tokens, shape.num_entries
    num_pieces = min(num_tokens, 2 * num_entries + num_tokens // chunk)
    ends, token_ends = batch.seq_lens, batch.query_starts[1:]
    last_chunks = (ends - 1) // chunk
    first_chunks = (ends - batch.query_starts.diff()) // chunk
    piece_ends = (last_chunks + 1 - first_chunks).cumsum(0, dtype=torch.int32)  # none for padding

    piece = torch.arange(num_pieces, dtype=torch.int32, device=ends.device)
    is_real = piece < piece_ends[-1]
    entry = torch.searchsorted(piece_ends, piece, right=True) * is_real
    first_key = (last_chunks[entry] + 1 - piece_ends[entry] + piece) * chunk * is_real
    end = ends[entry].minimum(first_key + chunk)
    seq_lens = (end - first_key) * is_real
    query_ends = (token_ends[entry] - ends[entry] + end).where(is_real, token_ends[-1])
    query_starts = torch.cat([batch.query_starts[:1], query_ends])

    columns = first_key[:, None] // block_size + torch.arange(
        chunk // block_size, device=ends.device
    )
    tables = batch.block_tables[entry[:, None], columns.clamp_(max=batch.block_tables.shape[1] - 1)]
    decode_lens = seq_lens[:num_entries] * (batch.decode_lens > 0)
    return Keys(tables, seq_lens, query_starts, tables[:num_entries], decode_lens)
