"""Choose the next token of each running completion, without the host's help."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from pagedkv.engine.sampling import reference
from pagedkv.engine.sampling.layout import COUNT_ONE, Column
from pagedkv.engine.sampling.rows import Masks, RowSetup, RowTables
from pagedkv.errors import InvalidArgumentError
from pagedkv.gpu import runtime

if TYPE_CHECKING:
    from pagedkv.engine.sampling.launch import KernelSampler


class Sampler:
    """A table of rows, one for each running completion, and the call that samples from them.

    A row keeps its own position and penalty counts, and `sample` advances them on the device. So
    the next step can be queued before the host has seen this one's tokens. Use one stream.
    """

    def __init__(
        self,
        num_rows: int,
        vocab_size: int,
        *,
        device: torch.device | str,
        use_triton: bool | None = None,
        keeps_scores: bool = False,
        batch_invariant: bool = False,
    ) -> None:
        """By default a GPU uses the kernels. Only they can be captured in a CUDA graph.

        With `keeps_scores`, each call leaves in `scores` the logits that each line's token was
        drawn from: after penalties, masks and the temperature, and -inf where a filter ruled out.
        With `batch_invariant`, a line is rounded alike wherever it lies, and whoever has a mask.
        """
        device = torch.device(device)
        if use_triton is None:
            use_triton = runtime.has_triton(device)
        self._num_rows = num_rows
        self._tables = RowTables(num_rows, vocab_size, device)
        self._sample: KernelSampler | reference.TorchSampler
        if use_triton:
            from pagedkv.engine.sampling import launch

            self._sample = launch.KernelSampler(self._tables, keeps_scores, batch_invariant)
        else:
            self._sample = reference.TorchSampler(self._tables, keeps_scores)
        self.scores = self._sample.scores

    def admit(self, setups: Sequence[RowSetup]) -> None:
        """Hand rows to completions. Steps that are already queued still see the old state."""
        for setup in setups:
            if not 0 <= setup.row < self._num_rows:
                raise InvalidArgumentError(f"row must be in [0, {self._num_rows}), got {setup.row}")
        if setups:
            self._tables.write(setups)

    @property
    def lengths(self) -> torch.Tensor:
        """A view of how many tokens each row has, its prompt included."""
        return self._tables.settings[:, Column.POSITION]

    def noise_keys(self, rows: torch.Tensor) -> torch.Tensor:
        """For each row, an int64 that depends only on its seed and which completion it is."""
        keys = self._tables.settings[:, Column.KEY_LOW : Column.KEY_HIGH + 1]
        return keys.index_select(0, rows).view(torch.int64)[:, 0]

    def sample(
        self, logits: torch.Tensor, rows: torch.Tensor, *, masks: Masks | None = None
    ) -> torch.Tensor:
        """One int64 token for each line of `logits` [batch, vocab], which stays unchanged.

        `rows` [batch] says whose each line is, and names a row at most once. Row -1 is padding: it
        gets token 0 and changes nothing. The result is a valid id even if the logits are NaN.

        A line with a mask gets a token that the mask allows, even if the row's options or the
        logits rule all of those out. The filters see only those tokens.
        """
        vocab_size = self._tables.vocab_size
        if logits.ndim != 2 or logits.shape[1] != vocab_size or len(logits) > self._num_rows:
            raise InvalidArgumentError(
                f"logits must be [at most {self._num_rows}, {vocab_size}], got {list(logits.shape)}"
            )
        if rows.shape != logits.shape[:1] or rows.dtype not in (torch.int32, torch.int64):
            raise InvalidArgumentError("rows must hold an int32 or int64 for each line of logits")
        if not logits.device == rows.device == self._tables.settings.device:
            raise InvalidArgumentError(f"logits and rows must be on {self._tables.device}")
        if masks is not None:
            self._check_masks(masks, rows)
        if len(rows) == 0:
            return rows.long()
        return self._sample(logits, rows, masks)

    def take_back(self, rows: torch.Tensor, tokens: torch.Tensor) -> None:
        """Undo the latest calls of `sample`, given all their `rows` and results."""
        settings, marks = self._tables.settings, self._tables.marks
        counts, rows = -(rows >= 0).int(), rows.clamp(min=0).long()
        settings.view(-1).index_add_(0, rows * settings.stride(0) + Column.POSITION.value, counts)
        marks.view(-1).index_add_(0, rows * marks.stride(0) + tokens, counts * COUNT_ONE)

    def _check_masks(self, masks: Masks, rows: torch.Tensor) -> None:
        bits, indices = masks
        num_words = -(-self._tables.vocab_size // 32)
        if bits.shape[1:] != (num_words,) or not len(bits) or indices.shape != rows.shape:
            raise InvalidArgumentError(
                f"masks must have bits [at least 1, {num_words}], and an index for each line"
            )
        for each in masks:
            if each.dtype != torch.int32 or each.device != rows.device or not each.is_contiguous():
                raise InvalidArgumentError(f"masks must be contiguous int32 on {rows.device}")
