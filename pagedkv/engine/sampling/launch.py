"""Launch the sampling kernels."""

import torch
import triton

from pagedkv.engine.sampling import kernels, layout
from pagedkv.engine.sampling.rows import Masks, RowTables
from pagedkv.gpu import runtime

SUMMARY_WARPS = 4
CHOICE_WARPS = 8
CHOICE_BLOCK = 4096


class KernelSampler:
    """Owns the scratch space, which never moves, so that captured graphs stay valid."""

    def __init__(self, tables: RowTables, keeps_scores: bool, is_invariant: bool) -> None:
        self._tables, self._is_invariant = tables, is_invariant
        self._num_tiles = triton.cdiv(tables.vocab_size, layout.TILE)
        shape = (len(tables.settings), self._num_tiles, 2)
        self._summaries = torch.empty(shape, dtype=torch.float32, device=tables.device)
        self._candidate_scores = torch.empty_like(tables.marks, dtype=torch.float32)
        self._candidate_ids = torch.empty_like(tables.marks)
        # Candidates are done with once the token is drawn. A line that never samples stays finite.
        self.scores = self._candidate_scores.zero_() if keeps_scores else None
        self._no_masks: Masks | tuple[None, None] = None, None
        if is_invariant:  # so that all steps run one compilation, whose sums have one order
            bits = tables.settings.new_zeros(1, triton.cdiv(tables.vocab_size, 32))
            self._no_masks = Masks(bits, bits.new_full((len(tables.settings),), -1))

    def __call__(
        self, logits: torch.Tensor, rows: torch.Tensor, masks: Masks | None
    ) -> torch.Tensor:
        tables, device, batch = self._tables, logits.device, len(rows)
        if logits.stride(1) != 1 or (self._is_invariant and not _is_aligned_as_usual(logits)):
            logits = logits.clone(memory_format=torch.contiguous_format)
        tokens = torch.empty(batch, dtype=torch.int64, device=device)
        state = (tables.settings, tables.marks, tables.biases, self._summaries)
        arguments = (
            logits,
            logits.stride(0),
            rows.contiguous(),
            *state,
            *(masks or self._no_masks),
        )
        constants = {
            "VOCAB": tables.vocab_size,
            "PDL": runtime.hardware(device).has_pdl,
            "enable_fp_fusion": False,  # both kernels must round a penalised logit alike
        }
        runtime.launch(
            kernels.summarise_tiles,
            (self._num_tiles, batch),
            device,
            *arguments,
            num_warps=SUMMARY_WARPS,
            **constants,
        )
        runtime.launch(
            kernels.choose_tokens,
            (batch,),
            device,
            *arguments,
            self._candidate_scores,
            self._candidate_ids,
            tokens,
            TILES=triton.next_power_of_2(self._num_tiles),
            BLOCK=min(CHOICE_BLOCK, triton.next_power_of_2(tables.vocab_size)),
            KEEPS_SCORES=self.scores is not None,
            num_warps=CHOICE_WARPS,
            **constants,
        )
        return tokens


def _is_aligned_as_usual(logits: torch.Tensor) -> bool:
    """Whether Triton, which specialises on multiples of 16, takes these for contiguous ones."""
    stride, vocab_size = logits.stride(0), logits.shape[1]
    return logits.data_ptr() % 16 == 0 and (stride % 16 == 0) == (vocab_size % 16 == 0)
