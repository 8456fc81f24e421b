"""Looking drafts up, laying them into a step, and accepting them, in plain torch.

`kernels` has the same three functions, as one launch each.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pagedkv.engine.inputs import ModelInputs
from pagedkv.engine.speculation.protocols import DraftBatch

NO_DRAFT = -1


class Runs(NamedTuple):
    """The tokens that each entry gains in a step. A run is at most `1 + drafts` wide."""

    lines: Tensor  # [entries, width]; the step's token whose logits give each token of the run
    drafts: Tensor  # [entries, width]; what each token must be for the run to go on
    rows: Tensor  # [entries]; the sampler's row, or -1 once the run has ended
    tokens: Tensor  # [entries, width]
    counts: Tensor  # [entries]

    @classmethod
    def empty(cls, num_entries: int, width: int, device: torch.device) -> "Runs":
        def new(*size: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.empty(num_entries, *size, dtype=dtype, device=device)

        return cls(new(width), new(width), new(), new(width, dtype=torch.int64), new())


def look_up(batch: DraftBatch, min_match: int, max_match: int) -> Tensor:
    """What followed the longest earlier match of each sequence's end; among equals, the latest.

    A match near the end has too little after it, and that part is then repeated.
    """
    device = batch.rows.device
    drafts = batch.rows.new_full((len(batch.rows), batch.num_drafts), NO_DRAFT)
    pairs = zip(batch.rows.tolist(), batch.lengths.tolist(), strict=True)
    for entry, (row, length) in enumerate(pairs):
        tokens, after = batch.token_ids[row], None
        places = torch.arange(1, max(length, 1), device=device)  # where a match may end
        for size in range(1, min(max_match, length - 1) + 1):
            places = places[places >= size]
            places = places[tokens[places - size] == tokens[length - size]]
            if not len(places):
                break
            if size >= min_match:
                after = int(places[-1])
        if after is not None:
            offsets = torch.arange(batch.num_drafts, device=device) % (length - after)
            drafts[entry] = tokens[after + offsets]
    return drafts


def place(batch: ModelInputs, drafts: Tensor, vocab_size: int, runs: Runs) -> None:
    """Put as many drafts as fit after each entry's token in `batch`, and start the runs."""
    starts, num_queries = batch.query_starts[:-1, None], batch.query_starts.diff()[:, None]
    offsets = torch.arange(runs.lines.shape[1], device=drafts.device)
    runs.lines.copy_((starts + offsets) * (offsets < num_queries))
    drafts = drafts.long()
    drafts = drafts * ((drafts >= 0) & (drafts < vocab_size))
    fits = offsets[1:] < num_queries
    batch.token_ids[runs.lines[:, 1:][fits]] = drafts[fits]
    runs.drafts.fill_(NO_DRAFT)[:, :-1] = drafts.where(fits, NO_DRAFT)
    runs.rows.copy_(batch.sample_rows)
    runs.counts.fill_(1)


def accept(runs: Runs, offset: int, tokens: Tensor, batch: DraftBatch) -> None:
    """Add `tokens` to the runs that go on, and to their rows. End those with another draft."""
    goes_on = runs.rows >= 0
    runs.tokens[:, offset] = tokens
    runs.counts.masked_fill_(goes_on, offset + 1)
    batch.token_ids[runs.rows[goes_on], batch.lengths[goes_on] + offset] = tokens[goes_on].int()
    runs.rows.masked_fill_(tokens != runs.drafts[:, offset], -1)
