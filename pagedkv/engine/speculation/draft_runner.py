"""A runner whose draft model rests in plain steps, and catches up before a step with drafts::

    main model    | prompt | plain | plain |          | verify | verify |
    draft model                            | catch up | draft  | draft  |

A row's draft model reads no K or V that it has not written for that row's tokens, so it never
sees what a block held before. Into a shared block it writes what every holder would.
"""

import copy
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pagedkv.engine.graphs import Graphs
from pagedkv.engine.inputs import ModelInputs, Shape
from pagedkv.engine.limits import Limits
from pagedkv.engine.model import LoadedModel, Model
from pagedkv.engine.options import EngineOptions
from pagedkv.engine.policy import OWN_BACKENDS, AttentionPolicy
from pagedkv.engine.runner import LaunchedStep
from pagedkv.engine.speculation.backlog import Backlog, Gap
from pagedkv.engine.speculation.config import SpeculativeConfig
from pagedkv.engine.speculation.draft_model import Pair
from pagedkv.engine.speculation.protocols import DraftBatch
from pagedkv.engine.speculation.runner import SpeculativeRunner
from pagedkv.engine.speculation.shapes import DraftShapes, catch_up_shapes
from pagedkv.engine.speculation.stopwatch import Stopwatch
from pagedkv.scheduler import Step


class DraftModelRunner(SpeculativeRunner):
    """The graphs of its plain steps hold the main model alone."""

    def __init__(
        self,
        loaded: LoadedModel,
        limits: Limits,
        options: EngineOptions,
        stream: torch.cuda.Stream | None,
        *,
        config: SpeculativeConfig,
        shapes: DraftShapes,
        draft: Model,
        backlog: Backlog,
    ) -> None:
        pair = Pair(loaded.stand_in or loaded.model, draft)
        policy = AttentionPolicy(loaded._replace(model=pair), limits, options)
        super().__init__(loaded, limits, options, policy, stream, config=config, shapes=shapes)
        self._verifier = self._pair = pair
        self._backlog = backlog
        self._chunk_shapes = catch_up_shapes(limits)
        self._chunk_graphs: Graphs | None = None

    def start(self, num_blocks: int, *, use_graphs: bool) -> None:
        super().start(num_blocks, use_graphs=use_graphs)
        largest_first = self._chunk_shapes[::-1]
        with self.on_device():
            if self._buckets is None:
                if self._policy.backend not in OWN_BACKENDS:  # it may refuse the draft model
                    self._read(Shape(1, 1, is_decode=True))
            elif use_graphs:
                self._chunk_graphs = Graphs(self._read, largest_first, warm_each=True)
            else:
                for shape in largest_first:
                    self._read(shape)
        # A block's draft layers may still hold another request's K and V, so no file may get them.
        places, first = self.layout.places.items(), self._pair.first_draft_layer
        self.layout = copy.copy(self.layout)
        self.layout.places = {layer: place for layer, place in places if layer < first}

    def launch(self, step: Step) -> LaunchedStep:
        """A step with drafts admits nobody, so the device has its rows' tokens and blocks."""
        gaps = self._backlog.take(step) if step.num_lookahead else []
        if not gaps:
            return super().launch(step)
        watch = Stopwatch(self._stream)
        self._catch_up(gaps)
        watch.stop()
        launched = super().launch(step)
        if (step_seconds := launched.seconds) is None:
            return launched

        def seconds() -> float:  # asked for once, when the step has ended
            self._backlog.note_time(gaps, watch.seconds())
            return step_seconds()

        return launched._replace(seconds=seconds)

    def _run(self, step: Step) -> tuple[Tensor, ...]:
        if not step.num_lookahead:
            self._backlog.add(step)
        return super()._run(step)

    def _propose(self, batch: DraftBatch, batches: Sequence[ModelInputs]) -> Tensor:
        return self._pair.draft(batches, batch.num_drafts, self._attend, self._sampler)

    def _catch_up(self, gaps: Sequence[Gap]) -> None:
        with self.on_device():
            for pieces in _cut(gaps, self._chunk_shapes[-1].num_tokens):
                chunk = _as_step(pieces, self._limits.block_size)
                self._rows.upload(chunk)
                shape = Shape(chunk.num_tokens, len(pieces), is_decode=False)
                if self._buckets is not None:
                    shape = next(s for s in self._chunk_shapes if s.num_tokens >= chunk.num_tokens)
                if self._chunk_graphs is None:
                    self._read(shape)
                else:
                    self._chunk_graphs.replay(shape)

    def _read(self, shape: Shape) -> tuple[Tensor, ...]:
        """Write the draft model's K and V for the uploaded chunk. It has no results."""
        batches = [self._rows.gather(shape, group) for group in range(self.layout.num_tables)]
        self._pair.read(batches[0].token_ids, batches[0].positions, self._attend(batches, shape))
        return ()


def _cut(gaps: Sequence[Gap], size: int) -> Iterator[list[Gap]]:
    """Chunks of `size` tokens, and the rest."""
    pieces, room = [], size
    for row, start, stop in gaps:
        while count := min(room, stop - start):
            pieces.append(Gap(row, start, start + count))
            start, room = start + count, room - count
            if not room:
                yield pieces
                pieces, room = [], size
    if pieces:
        yield pieces


def _as_step(pieces: Sequence[Gap], block_size: int) -> Step:
    """One that changes no row, and samples nothing."""
    query_lens = tuple(piece.stop - piece.start for piece in pieces)
    return Step(
        rows=tuple(piece.row for piece in pieces),
        start_positions=tuple(piece.start for piece in pieces),
        query_lens=query_lens,
        num_tokens=sum(query_lens),
        num_decodes=0,
        num_samples=0,
        admissions=(),
        new_blocks=(),
        copies=(),
        block_size=block_size,
        num_shared_blocks=0,
        _epochs=(),
        _sampling_earlier=(),
    )
