"""The tokens and block table of every running sequence, kept on the device.

A step uploads only what changed and a few integers for each entry. The model's inputs are then
gathered on the device, where the token that the previous step sampled already lies.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from pagedkv.engine.inputs import ModelInputs, Shape
from pagedkv.engine.limits import Limits
from pagedkv.errors import InvalidArgumentError
from pagedkv.scheduler import Step

_NUM_UPLOADED_FIELDS = 7  # the last fields of `ModelInputs`


class DeviceRows:
    """All tables lie in one array of cells, so that one scatter applies a step's changes::

    | tokens [rows, max_model_len] | blocks [groups, rows, max blocks] | a cell for padding |
    """

    def __init__(
        self, limits: Limits, device: torch.device, *, use_triton: bool, num_groups: int = 1
    ) -> None:
        num_rows, length = limits.max_num_seqs, limits.max_model_len
        width = limits.max_blocks_per_seq
        self._limits = limits
        self._device = device
        self._first_block_cell = num_rows * length
        self._spare_cell = num_rows * (length + num_groups * width)
        if self._spare_cell >= 2**31:
            raise InvalidArgumentError(
                f"max_num_seqs ({num_rows:,}) rows of max_model_len ({length:,}) tokens need "
                "tables of over 8 GiB: lower one of them"
            )
        self._cells = self._zeros(self._spare_cell + 1)
        self._tokens = self._cells[: self._first_block_cell].view(num_rows, length)
        self._blocks = self._cells[self._first_block_cell : -1].view(-1, num_rows, width).unbind()
        # Rounded up to 16 bytes, since Triton compiles anew for a pointer that is not aligned.
        self._entries = self._zeros(_NUM_UPLOADED_FIELDS, num_rows // 4 * 4 + 4)
        self._token_ids, self._positions, *self._slots = (
            self._zeros(limits.max_num_batched_tokens, dtype=torch.int64)
            for _ in range(2 + num_groups)
        )
        self._block_tables = [self._zeros(num_rows, width) for _ in range(num_groups)]
        self._gather: Callable[[Tensor, Tensor, ModelInputs, int], None] = gather_inputs
        self._settle: Callable[[Tensor, Tensor, int], None] = settle_lengths
        self._append: Callable[[Tensor, Tensor, Tensor], None] = append_tokens
        self.keeps_cached_tokens = False  # no step reads them
        if use_triton:
            from pagedkv.engine import rows_kernel

            self._gather, self._settle = rows_kernel.gather_inputs, rows_kernel.settle_lengths
            self._append = rows_kernel.append_tokens
        self.upload(None)

    def upload(self, step: Step | None, *, samples: bool = True) -> None:
        """Queue the copies that describe `step`. `None` is a step of nothing but padding.

        Without `samples`, the sampler takes every entry for padding, and so changes no row.
        """
        if step is not None and (step.admissions or step.new_blocks):
            cells, values = self._stage(self._changes(step)).to(self._device, non_blocking=True)
            self._cells.index_put_((cells,), values)
        self._entries.copy_(self._stage(self._describe(step, samples)), non_blocking=True)

    def upload_samples(self, step: Step) -> tuple[Tensor, Tensor]:
        """The `sample_rows` and `sample_cells` that `upload` left out."""
        self._entries.copy_(self._stage(self._describe(step, True)), non_blocking=True)
        *_, rows, _indices, cells, _decode_lens = self._entries[:, : step.num_samples]
        return rows, cells

    def settle(self, lengths: Tensor) -> None:
        """Move the uploaded decodes from the host's bounds to the true `lengths` [rows]."""
        self._settle(self._entries, lengths, self._limits.max_model_len)

    def gather(self, shape: Shape, group: int = 0) -> ModelInputs:
        """The inputs of the uploaded step, padded to `shape`. A CUDA graph can capture this."""
        batch = self.inputs(shape, group)
        self._gather(self._tokens, self._blocks[group], batch, self._limits.block_size)
        return batch

    def inputs(self, shape: Shape, group: int = 0) -> ModelInputs:
        """The buffers that `gather` fills."""
        fields = self._token_ids, self._positions, self._slots[group]
        token_ids, positions, slots = (field[: shape.num_tokens] for field in fields)
        rows, seq_lens, _, *other_fields = self._entries[:, : shape.num_entries]
        query_starts = self._entries[2, : shape.num_entries + 1]
        tables = self._block_tables[group][: shape.num_entries]
        return ModelInputs(
            token_ids, positions, slots, tables, rows, seq_lens, query_starts, *other_fields
        )

    def append(self, sample_cells: Tensor, tokens: Tensor) -> None:
        """Put the tokens sampled for the first entries at the ends of their rows."""
        self._append(self._cells, sample_cells, tokens)

    @property
    def all_tokens(self) -> Tensor:
        """[rows, max_model_len]. Past a sequence's end lie tokens of earlier ones."""
        return self._tokens

    def tokens(self, row: int, start: int, stop: int) -> Tensor:
        return self._tokens[row, start:stop]

    def _describe(self, step: Step | None, samples: bool) -> np.ndarray:
        entries = np.zeros(self._entries.shape, np.int32)
        rows, seq_lens, query_starts, sample_rows, sample_indices, sample_cells = entries[:-1]
        decode_lens = entries[-1]
        sample_rows[:] = -1
        sample_cells[:] = self._spare_cell
        if step is not None:
            count, sampling = len(step.rows), slice(step.num_samples)
            rows[:count] = step.rows
            query_starts[1 : count + 1] = step.query_lens
            seq_lens[:count] = step.start_positions
            seq_lens[:count] += query_starts[1 : count + 1]
            query_starts.cumsum(out=query_starts)
            sample_indices[sampling] = query_starts[1:][sampling] - 1
            if samples:
                sample_rows[sampling] = rows[sampling]
                sample_cells[sampling] = rows[sampling] * self._limits.max_model_len
                sample_cells[sampling] += seq_lens[sampling]
            decode_lens[: step.num_decodes] = seq_lens[: step.num_decodes]
        return entries

    def _changes(self, step: Step) -> np.ndarray:
        """[2, changes]: cells, and their new values."""
        length, width = self._limits.max_model_len, self._limits.max_blocks_per_seq
        cells: list[int] = []
        values: list[int] = []
        for row, column, block in step.new_blocks:
            cells.append(self._first_block_cell + row * width + column)
            values.append(block)
        for group, row, column, block in step.group_blocks:
            table = group * self._limits.max_num_seqs + row
            cells.append(self._first_block_cell + table * width + column)
            values.append(block)
        parts = [np.array([cells, values], np.int32)]
        for admission in step.admissions:
            cached = 0 if self.keeps_cached_tokens else admission.num_cached_tokens
            parts.append(_run(admission.row * length + cached, admission.token_ids[cached:]))
            parts.append(
                _run(self._first_block_cell + admission.row * width, admission.block_table)
            )
        # Other libraries' kernels may load a block behind a window, so `NO_BLOCK` becomes block 0.
        return np.concatenate(parts, axis=1).clip(min=0)

    def _stage(self, array: np.ndarray) -> Tensor:
        # torch's pool of pinned memory hands a buffer out again only once its copy has ended.
        is_pinned = self._device.type == "cuda"
        staged = torch.empty(array.shape, dtype=torch.int32, device="cpu", pin_memory=is_pinned)
        staged.numpy()[:] = array
        return staged

    def _zeros(self, *size: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.zeros(size, dtype=dtype, device=self._device)


def gather_inputs(tokens: Tensor, blocks: Tensor, batch: ModelInputs, block_size: int) -> None:
    """Fill in the batch's `token_ids`, `positions`, `slots` and `block_tables`."""
    index = torch.arange(len(batch.token_ids), dtype=torch.int32, device=tokens.device)
    ends = batch.query_starts[1:]
    is_real = index < ends[-1]
    entry = torch.searchsorted(ends, index, right=True) * is_real
    row = batch.rows[entry]
    position = (batch.seq_lens[entry] - ends[entry] + index) * is_real
    slot = blocks[row, position // block_size].long() * block_size + position % block_size
    batch.token_ids.copy_(tokens[row, position] * is_real)
    batch.positions.copy_(position)
    batch.slots.copy_(slot.where(is_real, -1))
    torch.index_select(blocks, 0, batch.rows, out=batch.block_tables)


def append_tokens(cells: Tensor, sample_cells: Tensor, tokens: Tensor) -> None:
    cells.index_put_((sample_cells[: len(tokens)],), tokens.int())


def settle_lengths(entries: Tensor, lengths: Tensor, max_model_len: int) -> None:
    """Rewrite the decodes' `seq_lens`, `decode_lens` and, if they sample, `sample_cells`."""
    rows, seq_lens, _, sample_rows, _, sample_cells, decode_lens = entries[:, :-1]
    decodes, length = decode_lens > 0, lengths[rows]
    seq_lens.copy_((length + entries[2].diff() - 1).where(decodes, seq_lens))
    cells = rows * max_model_len + length
    sample_cells.copy_(cells.where(decodes & (sample_rows >= 0), sample_cells))
    decode_lens.copy_(length * decodes)


def _run(first_cell: int, values: Sequence[int]) -> np.ndarray:
    cells = np.arange(first_cell, first_cell + len(values), dtype=np.int32)
    return np.stack([cells, np.array(values, np.int32)])
