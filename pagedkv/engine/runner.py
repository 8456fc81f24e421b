"""Runs the scheduler's steps on the device, and never waits for one."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from pagedkv.engine import progress
from pagedkv.engine.attend import PagedAttend
from pagedkv.engine.blocks import Blocks, make_blocks
from pagedkv.engine.graphs import Buckets, Graphs
from pagedkv.engine.inputs import ModelInputs, Shape
from pagedkv.engine.limits import Limits
from pagedkv.engine.logprobs import PROMPT_CHUNK_TOKENS, LogprobTensors
from pagedkv.engine.model import LoadedModel
from pagedkv.engine.model.decoder import Decoder
from pagedkv.engine.modes import overrides
from pagedkv.engine.options import EngineOptions
from pagedkv.engine.policy import AttentionPolicy
from pagedkv.engine.request import Request
from pagedkv.engine.rows import DeviceRows
from pagedkv.engine.sampling.rows import Masks, RowSetup
from pagedkv.engine.scoring import PromptScores, Scorer, make_sampler
from pagedkv.engine.states import RowStates
from pagedkv.errors import InvalidArgumentError
from pagedkv.scheduler import Admission, Step


class PendingStep(NamedTuple):
    """A step that has yet to sample. Its tensors last until the next forward pass."""

    step: Step
    hidden: Tensor
    logits: Tensor


class LaunchedStep(NamedTuple):
    """A step, and host tensors that hold its results once `wait` has returned."""

    step: Step
    tokens: Tensor
    logprobs: LogprobTensors | None
    prompt_scores: list[PromptScores]
    done: torch.cuda.Event | None
    counts: Tensor | None = None  # of a step that looks ahead, for `Scheduler.commit`
    seconds: Callable[[], float] | None = None  # that the device took, if it was timed

    def wait(self) -> list[int]:
        """The sampled tokens."""
        if self.done is not None:
            self.done.synchronize()
        return self.tokens.tolist()


class Runner:
    """Owns all that is on the device. On a GPU it works on a stream of its own.

    Steps that look ahead need a subclass, which extends `_shapes`, `_run` and `_forward`.
    """

    def __init__(
        self,
        loaded: LoadedModel,
        limits: Limits,
        options: EngineOptions,
        policy: AttentionPolicy,
        stream: torch.cuda.Stream | None = None,
    ) -> None:
        """The cache has one block until `start`, so that the rest can be measured first."""
        self._model = loaded.stand_in or loaded.model
        self._device = loaded.device
        self._limits = limits
        self._policy = policy
        self.layout = layout = policy.layout
        on_gpu, use_triton = self._device.type == "cuda", policy.backend == "triton"
        self._stream = torch.cuda.Stream(self._device) if on_gpu and stream is None else stream
        self._mask_stream: torch.cuda.Stream | None = None
        self._buckets: Buckets | None = None
        if on_gpu and use_triton:
            self._buckets = Buckets(limits, may_share=policy.may_share)
        self._graphs: Graphs | None = None
        self._wait_for_caller()
        with self.on_device():
            self._cache = make_blocks(layout, 1, self._device)
            self._states: RowStates | None = None
            if layout.states:
                self._states = RowStates(layout, limits.max_num_seqs, self._device)
            self._rows = DeviceRows(
                limits, self._device, use_triton=use_triton, num_groups=layout.num_tables
            )
            self._sampler = make_sampler(limits.max_num_seqs, self._model, self._device, options)
        self._scorer = Scorer(self._model, self._rows, self._sampler, options)

    @property
    def stream(self) -> torch.cuda.Stream | None:
        return self._stream

    @property
    def blocks(self) -> Blocks:
        return self._cache

    @property
    def states(self) -> RowStates | None:
        return self._states

    def profile_run(self, max_logprobs: int) -> None:
        """Run the step that needs most memory: every token, every row, and logprobs on top."""
        limits, shares = self._limits, self._policy.may_share
        with self.on_device():
            shape = Shape(limits.max_num_batched_tokens, limits.max_num_seqs, is_decode=False)
            hidden, _logits, tokens = self._forward(shape._replace(shares_prefixes=shares))
            self._forward(Shape(limits.max_num_seqs, limits.max_num_seqs, is_decode=True))
            lines = hidden[:PROMPT_CHUNK_TOKENS]
            next_tokens = tokens[:1].expand(len(lines))
            self._scorer.score_states(lines, next_tokens, max_logprobs)

    def start(self, num_blocks: int, *, use_graphs: bool) -> None:
        """Allocate the cache, and compile and capture whatever a step can need."""
        with self.on_device():
            self._cache = make_blocks(self.layout, num_blocks, self._device)
            if self._buckets is None:
                if self._policy.backend not in ("torch", "triton"):  # it may refuse this model
                    self._forward(Shape(1, 1, is_decode=True))
            elif use_graphs:
                # With a fixed order of summing, any shape may be the first that calls cuBLAS.
                warm_each = self._policy.is_invariant or not isinstance(self._model, Decoder)
                shapes = self._shapes(self._buckets)
                self._graphs = Graphs(self._forward, shapes, warm_each=warm_each)
            else:
                for shape in progress.counted("Compiling kernels", self._shapes(self._buckets)):
                    self._forward(shape)

    def launch(self, step: Step) -> LaunchedStep:
        """Queue all of `step` behind those launched before it."""
        if step.admissions:
            self._wait_for_caller()
        with self.on_device():
            return self._send_results(step, *self._queue(step, samples=True))

    def forward(self, step: Step) -> PendingStep:
        """Queue `step` up to its logits. `sample` must follow before any other step is queued.

        It runs the same graph as `launch`, in which the sampler then finds nothing to do.
        """
        if step.admissions:
            self._wait_for_caller()
        with self.on_device():
            hidden, logits, _tokens = self._queue(step, samples=False)
            return PendingStep(step, hidden, logits[: step.num_samples])

    def sample(self, pending: PendingStep, masks: Masks | None = None) -> LaunchedStep:
        """Queue the rest of a step. `masks` are on the host, and must not be changed afterwards."""
        step, hidden, logits = pending
        with self.on_device():
            rows, cells = self._rows.upload_samples(step)
            if step.has_bounds:
                self._rows.settle(self._sampler.lengths)
            tokens = self._sampler.sample(logits, rows, masks=masks and self._upload(masks))
            self._rows.append(cells, tokens)
            return self._send_results(step, hidden, logits, tokens)

    def synchronize(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()

    def close(self) -> None:
        """Let go of everything, even if a stored traceback still refers to this object."""
        self.synchronize()
        vars(self).clear()

    def _shapes(self, buckets: Buckets) -> list[Shape]:
        return buckets.largest_first()

    def _queue(self, step: Step, *, samples: bool) -> tuple[Tensor, ...]:
        if step.admissions:
            self._sampler.admit([self._admit(admission) for admission in step.admissions])
        self._rows.upload(step, samples=samples)
        if step.has_bounds:
            self._rows.settle(self._sampler.lengths)
        if step.copies:
            self._cache.copy_blocks(step.copies)
        if self._states is not None:
            self._states.restore(step, self._cache)
        results = self._run(step)
        if self._states is not None:
            self._states.save(step, self._cache)
        return results

    def _send_results(
        self,
        step: Step,
        hidden: Tensor,
        logits: Tensor,
        tokens: Tensor,
        counts: Tensor | None = None,
    ) -> LaunchedStep:
        num_sampled, on_gpu = step.num_samples * (1 + step.num_lookahead), self._stream is not None
        if counts is not None:
            counts = counts[: step.num_samples].to("cpu", non_blocking=on_gpu)
        return LaunchedStep(
            step,
            tokens[:num_sampled].to("cpu", non_blocking=on_gpu),
            self._scorer.score_samples(step, logits, tokens),
            list(self._scorer.score_prompts(step, hidden)),
            None if self._stream is None else self._stream.record_event(),
            counts,
        )

    def _upload(self, masks: Masks) -> Masks:
        """A full batch has megabytes of masks, so they travel beside the forward pass."""
        if self._stream is None:
            return Masks(*(each.to(self._device) for each in masks))
        if self._mask_stream is None:
            self._mask_stream = torch.cuda.Stream(self._device)
        with torch.cuda.stream(self._mask_stream):
            masks = Masks(*(each.to(self._device, non_blocking=True) for each in masks))
        self._stream.wait_stream(self._mask_stream)
        for each in masks:
            each.record_stream(self._stream)
        return masks

    def _admit(self, admission: Admission) -> RowSetup:
        request = cast(Request, admission.request_id)
        self._scorer.admit(admission, request)
        return RowSetup(
            admission.row,
            request.params,
            request.seed,
            admission.sample,
            admission.token_ids,
            admission.num_prompt_tokens,
            request.ending_token_ids,
        )

    def _run(self, step: Step) -> tuple[Tensor, ...]:
        shares = self._policy.shares(step)
        if self._buckets is None:
            count = len(step.rows)
            shape = Shape(step.num_tokens, count, step.num_decodes == count, shares)
            return self._forward(shape, num_samples=step.num_samples)
        shape = self._buckets.fit(step)._replace(shares_prefixes=shares)
        return self._forward(shape) if self._graphs is None else self._graphs.replay(shape)

    def _forward(self, shape: Shape, *, num_samples: int | None = None) -> tuple[Tensor, ...]:
        """From the uploaded step to its hidden states, logits and tokens: all a graph holds."""
        batches = [self._rows.gather(shape, group) for group in range(self.layout.num_tables)]
        batch = batches[0]
        hidden = self._model.forward(batch.token_ids, batch.positions, self._attend(batches, shape))
        if not isinstance(hidden, Tensor) or hidden.shape[:1] != batch.token_ids.shape:
            raise InvalidArgumentError("model.forward must return a tensor [tokens, hidden]")
        if num_samples == 0:
            return hidden, hidden.new_empty(0, self._model.vocab_size), batch.token_ids[:0]
        last = hidden
        if not shape.is_decode:
            last = hidden.index_select(0, batch.sample_indices[:num_samples])
        logits = self._model.compute_logits(last)
        tokens = self._sampler.sample(logits, batch.sample_rows[:num_samples])
        self._rows.append(batch.sample_cells, tokens)
        return hidden, logits, tokens

    def _attend(self, batches: Sequence[ModelInputs], shape: Shape) -> PagedAttend:
        return PagedAttend(self._cache, self._states, batches, shape, self._policy, self._sampler)

    def _wait_for_caller(self) -> None:
        """The caller's stream may still be loading the weights, or changing them."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))

    @contextlib.contextmanager
    def on_device(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode())
            for mode in overrides(self._device.type):
                stack.enter_context(mode)
            if self._stream is not None:
                stack.enter_context(torch.cuda.stream(self._stream))
            yield


NewRunner = Callable[[LoadedModel, Limits, EngineOptions, torch.cuda.Stream | None], Runner]


def new_runner(
    loaded: LoadedModel, limits: Limits, options: EngineOptions, stream: torch.cuda.Stream | None
) -> Runner:
    return Runner(loaded, limits, options, AttentionPolicy(loaded, limits, options), stream)
