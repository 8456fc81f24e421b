"""What the model reads in one step, and its padded sizes."""

from typing import NamedTuple

from torch import Tensor


class Shape(NamedTuple):
    """The sizes of a batch, padding included. One CUDA graph serves one shape."""

    num_tokens: int
    num_entries: int
    is_decode: bool  # each entry has one token and samples
    shares_prefixes: bool = False  # decoding entries attend once to the blocks they have in common
    max_query_len: int = 0  # in a step that looks ahead, whose entries are all short


class ModelInputs(NamedTuple):
    """Views of buffers that never move. A padding entry has no tokens and no keys."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]; -1 for padding
    block_tables: Tensor  # [entries, max blocks]
    rows: Tensor  # [entries]
    seq_lens: Tensor  # [entries]
    query_starts: Tensor  # [entries + 1]
    sample_rows: Tensor  # [entries]; -1 for an entry that does not sample
    sample_indices: Tensor  # [entries]; the token whose logits the entry samples from
    sample_cells: Tensor  # [entries]; the cell that receives the sampled token
    decode_lens: Tensor  # [entries]; as `seq_lens` without guesses, but 0 for a prompt's chunk
