"""A runner whose steps can look ahead. One graph drafts, runs the model, and verifies.

The sampler's noise depends only on a request's seed and position. So each position is sampled as
plain decoding would, in turn, and a run goes on for as long as the token equals the draft::

    model reads   a   b'  c'  d'      a is the last token, and the others are drafts
    sampler gives b   c   x   -       x is not d', so the run is b, c, x
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pagedkv.engine.graphs import Buckets
from pagedkv.engine.inputs import ModelInputs, Shape
from pagedkv.engine.limits import Limits
from pagedkv.engine.model import LoadedModel
from pagedkv.engine.options import EngineOptions
from pagedkv.engine.policy import AttentionPolicy
from pagedkv.engine.runner import LaunchedStep, Runner
from pagedkv.engine.speculation import reference
from pagedkv.engine.speculation.config import SpeculativeConfig
from pagedkv.engine.speculation.protocols import DraftBatch
from pagedkv.engine.speculation.reference import Runs
from pagedkv.engine.speculation.shapes import DraftShapes, shape_for
from pagedkv.engine.speculation.stopwatch import Stopwatch
from pagedkv.errors import InvalidArgumentError
from pagedkv.scheduler import Step


class SpeculativeRunner(Runner):
    """Steps without drafts run as in any other runner."""

    def __init__(
        self,
        loaded: LoadedModel,
        limits: Limits,
        options: EngineOptions,
        policy: AttentionPolicy,
        stream: torch.cuda.Stream | None,
        *,
        config: SpeculativeConfig,
        shapes: DraftShapes,
    ) -> None:
        super().__init__(loaded, limits, options, policy, stream)
        self._config, self._draft_shapes = config, shapes
        self._rows.keeps_cached_tokens = True
        self._verifier = self._model  # runs the steps that have drafts
        self._last_hidden: Tensor | None = None  # [rows + 1, hidden], for a user's proposer
        self._ops: Any = reference
        if policy.backend == "triton":
            from pagedkv.engine.speculation import kernels

            self._ops = kernels

    def start(self, num_blocks: int, *, use_graphs: bool) -> None:
        super().start(num_blocks, use_graphs=use_graphs)
        with self.on_device():
            self._rows.settle(self._sampler.lengths)  # it runs outside the graphs, so compile it
            if self._buckets is None and self._config.proposer is not None:  # a fault shows now
                for shape in self._draft_shapes.all()[:1]:
                    self._forward(shape)

    def launch(self, step: Step) -> LaunchedStep:
        """Time the steps that have drafts, or could have."""
        could_draft = step.num_decodes == len(step.rows) and not step.admissions
        if not (self._config.is_adaptive and could_draft and self._size_for(step)):
            return super().launch(step)
        watch = Stopwatch(self._stream)
        launched = super().launch(step)
        return launched._replace(done=watch.stop(), seconds=watch.seconds)

    def _size_for(self, step: Step) -> int:
        return self._draft_shapes.size_for(len(step.rows)) or 0

    def _shapes(self, buckets: Buckets) -> list[Shape]:
        return sorted([*super()._shapes(buckets), *self._draft_shapes.all()], reverse=True)

    def _run(self, step: Step) -> tuple[Tensor, ...]:
        if not step.num_lookahead:
            return super()._run(step)
        size = len(step.rows) if self._buckets is None else self._size_for(step)
        shape = shape_for(size, step.num_lookahead)
        return self._forward(shape) if self._graphs is None else self._graphs.replay(shape)

    def _forward(self, shape: Shape, *, num_samples: int | None = None) -> tuple[Tensor, ...]:
        if shape.max_query_len:
            return self._draft_and_verify(shape)
        results = super()._forward(shape, num_samples=num_samples)
        if self._config.proposer is not None:
            step = self._rows.inputs(shape)
            lines = (step.query_starts[1:] - 1).clamp_(min=0)
            self._keep_hidden(step, results[0].index_select(0, lines))
        return results

    def _draft_and_verify(self, shape: Shape) -> tuple[Tensor, ...]:
        """Hidden states, logits and tokens for each place in each entry's run, and the counts."""
        batches = [self._rows.gather(shape, group) for group in range(self.layout.num_tables)]
        step, size, width = batches[0], shape.num_entries, shape.max_query_len
        batch = DraftBatch(self._rows.all_tokens, step.rows, step.decode_lens, width - 1)
        runs = Runs.empty(size, width, self._device)
        self._ops.place(step, self._propose(batch, batches), self._model.vocab_size, runs)

        attend = self._attend(batches, shape)
        hidden = self._verifier.forward(step.token_ids, step.positions, attend)
        hidden = hidden.index_select(0, runs.lines.view(-1))
        logits = self._model.compute_logits(hidden)
        scores, processed = self._sampler.scores, []
        for offset, lines in enumerate(logits.unflatten(0, (size, width)).unbind(1)):
            self._ops.accept(runs, offset, self._sampler.sample(lines, runs.rows), batch)
            if scores is not None:  # each call overwrites them
                processed.append(scores[:size].clone())
        if processed:
            logits = torch.stack(processed, dim=1).flatten(0, 1)

        if self._config.proposer is not None:
            ends = torch.arange(size, device=self._device) * width + runs.counts - 1
            self._keep_hidden(step, hidden.index_select(0, ends))
        return hidden, logits, runs.tokens.view(-1), runs.counts

    def _propose(self, batch: DraftBatch, batches: Sequence[ModelInputs]) -> Tensor:
        config = self._config
        if config.proposer is None:
            return self._ops.look_up(batch, config.min_match, config.max_match)
        if self._last_hidden is None:  # at start-up, where only a pass shows the states' size
            self._forward(Shape(1, 1, is_decode=True))
            assert self._last_hidden is not None
        drafts = config.proposer.propose(batch, self._last_hidden.index_select(0, batch.rows))
        size = len(batch.rows), batch.num_drafts
        if not (
            isinstance(drafts, Tensor)
            and (drafts.shape, drafts.device) == (size, batch.rows.device)
            and drafts.dtype in (torch.int32, torch.int64)
        ):
            raise InvalidArgumentError(
                f"proposer.propose must return int32 or int64 token ids {list(size)} on "
                f"{batch.rows.device}"
            )
        return drafts

    def _keep_hidden(self, step: ModelInputs, hidden: Tensor) -> None:
        """Note each entry's latest state. Padding goes to a spare row."""
        spare = self._limits.max_num_seqs
        if self._last_hidden is None:  # never in a capture, since a plain call comes first
            self._last_hidden = hidden.new_zeros(spare + 1, *hidden.shape[1:])
        rows = step.rows.masked_fill(step.seq_lens == 0, spare).long()
        self._last_hidden.index_copy_(0, rows, hidden)
