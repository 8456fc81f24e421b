"""The logprobs of a step. Few requests ask for them, so they are computed outside the graphs."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pagedkv.engine.logprobs import LogprobTensors, invariant_score, prompt_logprobs, token_logprobs
from pagedkv.engine.model import Model
from pagedkv.engine.options import EngineOptions
from pagedkv.engine.request import Request
from pagedkv.engine.rows import DeviceRows
from pagedkv.engine.sampling.params import first_scored
from pagedkv.engine.sampling.sampler import Sampler
from pagedkv.scheduler import Admission, Step


class PromptScores(NamedTuple):
    """The logprobs of a request's prompt tokens from position `start` on."""

    request: Request
    start: int
    logprobs: LogprobTensors

    def deliver(self) -> None:
        count = self.request.params.prompt_logprobs or 0
        entries = [self.logprobs.entry(line, count) for line in range(len(self.logprobs.ranks))]
        self.request.state.add_prompt_logprobs(self.start, entries)


def make_sampler(
    num_rows: int, model: Model, device: torch.device, options: EngineOptions
) -> Sampler:
    """One that gives a `Scorer` what these options need."""
    return Sampler(
        num_rows,
        model.vocab_size,
        device=device,
        keeps_scores=options.logprobs_mode == "processed_logprobs",
        batch_invariant=options.deterministic,
    )


class Scorer:
    """Knows which rows want logprobs. Its results are on their way to the host."""

    def __init__(
        self, model: Model, rows: DeviceRows, sampler: Sampler, options: EngineOptions
    ) -> None:
        self._model = model
        self._rows = rows
        self._processed = sampler.scores
        self._score = invariant_score if options.deterministic else None
        self._counts: dict[int, int] = {}
        self._prompts: dict[int, Request] = {}

    def admit(self, admission: Admission, request: Request) -> None:
        row, params = admission.row, request.params
        self._counts.pop(row, None)
        self._prompts.pop(row, None)
        if params.logprobs is not None:
            self._counts[row] = params.logprobs
        is_first = admission.sample == 0 and len(admission.token_ids) == admission.num_prompt_tokens
        if params.prompt_logprobs is not None and is_first:
            self._prompts[row] = request

    def score_samples(self, step: Step, logits: Tensor, tokens: Tensor) -> LogprobTensors | None:
        """One line for each sampled token, up to the last entry that wants them."""
        if not self._counts:
            return None
        wanted = {
            entry: self._counts[row]
            for entry, row in enumerate(step.rows[: step.num_samples])
            if row in self._counts
        }
        if not wanted:
            return None
        if self._processed is not None and not step.num_lookahead:  # that step brings its own
            logits = self._processed
        lines, count = (max(wanted) + 1) * (1 + step.num_lookahead), max(wanted.values())
        return token_logprobs(logits[:lines], tokens[:lines], count, self._score).to_host()

    def score_states(self, hidden: Tensor, next_token_ids: Tensor, count: int) -> LogprobTensors:
        compute_logits = self._model.compute_logits
        return prompt_logprobs(compute_logits, hidden, next_token_ids, count, self._score)

    def score_prompts(self, step: Step, hidden: Tensor) -> Iterator[PromptScores]:
        if not self._prompts:
            return
        for entry, row in enumerate(step.rows):
            request = self._prompts.get(row)
            if request is None:
                continue
            # The state at each position scores the token at the next.
            after = step.start_positions[entry] + 1
            start = max(after, first_scored(request.params) or 0)
            stop = min(after + step.query_lens[entry], len(request.prompt.token_ids))
            if stop == len(request.prompt.token_ids):
                del self._prompts[row]
            if start < stop:
                first = step.query_starts[entry] + start - after
                logprobs = self.score_states(
                    hidden[first : first + stop - start],
                    self._rows.tokens(row, start, stop),
                    request.params.prompt_logprobs or 0,
                )
                yield PromptScores(request, start, logprobs.to_host())
