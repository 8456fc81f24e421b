"""What a user's own source of drafts gets, and gives."""

from typing import NamedTuple, Protocol

from torch import Tensor


class DraftBatch(NamedTuple):
    """The sequences of one step. The tensors are int32, on the engine's device, and read-only."""

    token_ids: Tensor
    """[rows, max_model_len]: each running sequence's prompt and output, and then stale tokens."""
    rows: Tensor
    """[entries]: each entry's row of `token_ids`."""
    lengths: Tensor
    """[entries]: how many tokens it has. 0 marks padding, whose drafts are not used."""
    num_drafts: int

    @property
    def last_token_ids(self) -> Tensor:
        """[entries]: the tokens that the drafts are to follow."""
        return self.token_ids[self.rows, (self.lengths - 1).clamp(min=0)]


class Proposer(Protocol):
    """Guesses the next tokens. A wrong guess costs time, and changes no output."""

    def propose(self, batch: DraftBatch, hidden: Tensor) -> Tensor:
        """Token ids [entries, batch.num_drafts]. Where it has no guess, any number will do.

        `hidden` [entries, hidden] has the model's states from which the last tokens were sampled.
        On a GPU this is captured in CUDA graphs, so it must not sync with the host.
        """
        ...
