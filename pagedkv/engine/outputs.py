"""What a request returns, and the state that builds it from tokens as they come."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pagedkv.engine.sampling.params import RequestOutputKind, SamplingParams, first_scored
from pagedkv.engine.text.detokenizer import Detokenizer
from pagedkv.engine.text.stop import (
    Hidden,
    SpecialStops,
    SpecialStopStrings,
    StopStrings,
    special_stops,
)
from pagedkv.engine.text.vocabulary import Vocabulary
from pagedkv.errors import InvalidArgumentError, PagedKVError


@dataclass(slots=True)
class Logprob:
    """A token's log-probability under the raw logits, and its rank there, from 1."""

    logprob: float
    rank: int | None = None
    decoded_token: str | None = None


@dataclass(slots=True)
class CompletionOutput:
    """One of a request's n completions."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None
    finish_reason: str | None = None  # "stop", "length", "abort" or "error"
    stop_reason: int | str | None = None  # which of stop or stop_token_ids; None for EOS
    message: dict[str, Any] | None = None  # in OpenAI's format, from a chat that is parsed

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True)
class RequestOutput:
    """A request's results so far, or since the last one, as its `output_kind` says."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int = 0
    first_token_time: float | None = field(default=None, compare=False)  # by time.monotonic()
    num_host_cached_tokens: int = 0  # those of the cached tokens that came from host memory
    num_store_cached_tokens: int = 0  # and those that came from the kv_store
    error: PagedKVError | None = None  # why its completions have ended with "error"


@dataclass(slots=True)
class Pause:
    """Until when, by `time.monotonic()`, a reader wants no output but a last one."""

    until: float = 0.0


class RequestState:
    """Collects a request's tokens, finds its stop strings, and hands out `RequestOutput`s."""

    def __init__(
        self,
        request_id: str,
        prompt: str | None,
        prompt_token_ids: list[int],
        params: SamplingParams,
        vocabulary: Vocabulary | None,
        *,
        starts_message: bool = False,
    ) -> None:
        """Without a `vocabulary` all text is empty. `starts_message` is as in `Prompt`."""
        if params.stop and vocabulary is None:
            raise InvalidArgumentError("stop strings need a tokenizer, and this model has none")
        if params.prompt_logprobs_start > len(prompt_token_ids):
            raise InvalidArgumentError(
                f"prompt_logprobs_start is {params.prompt_logprobs_start:,}, but the prompt has "
                f"{len(prompt_token_ids):,} tokens"
            )
        self.request_id = request_id
        self.prompt = prompt
        self.prompt_token_ids = prompt_token_ids
        self.params = params
        self.num_cached_tokens = 0
        self.num_cached_below = 0, 0  # from the host, and from the store
        self.error: PagedKVError | None = None
        self._is_delta = params.output_kind is RequestOutputKind.DELTA
        self._is_final_only = params.output_kind is RequestOutputKind.FINAL_ONLY
        self._first_token_time: float | None = None
        self._vocabulary = vocabulary if params.detokenize else None
        continued = () if starts_message else prompt_token_ids
        specials = special_stops(vocabulary, params)
        self._completions = [
            _Completion(index, continued, params, self._vocabulary, specials)
            for index in range(params.n)
        ]
        self._unfinished = set(range(params.n))  # each until all of its ending is recorded
        self._changed: set[int] = set()
        scored = first_scored(params)
        self._prompt_logprobs: list[dict[int, Logprob] | None] | None = (
            None if scored is None else [None] * scored
        )

    @property
    def finished(self) -> bool:
        return not self._unfinished

    def is_running(self, index: int) -> bool:
        return index in self._unfinished

    def append(
        self,
        index: int,
        token_id: int,
        finish_reason: str | None = None,
        logprobs: dict[int, Logprob] | None = None,
    ) -> bool:
        """Give completion `index` a token, and say whether the completion has ended.

        `finish_reason` is "stop" if the token is an ending one and "length" if no more may follow.
        An end without either is a stop string, which the scheduler has yet to hear of.
        """
        completion = self._completions[index]
        if completion.finish_reason is not None:
            return True
        if self._first_token_time is None:
            self._first_token_time = time.monotonic()
        if logprobs is not None:
            self._name_tokens(logprobs, is_at_start=completion.is_at_start)
        completion.append(token_id, finish_reason, logprobs)
        self._changed.add(index)
        if completion.finish_reason is None:
            return False
        self._unfinished.remove(index)
        return True

    def finish(self, finish_reason: str) -> None:
        """End the completions that still run, even one whose `append` was interrupted."""
        for index in self._unfinished:
            self._completions[index].cut_short(finish_reason)
        self._changed |= self._unfinished
        self._unfinished.clear()

    def add_prompt_logprobs(self, start: int, entries: Sequence[dict[int, Logprob]]) -> None:
        """Record the scores of prompt tokens `start` onwards. Ones already known are ignored."""
        known = self._prompt_logprobs
        if known is None:
            return
        if start > len(known):
            raise InvalidArgumentError(f"start must be at most {len(known)}, got {start}")
        for entry in entries[len(known) - start : len(self.prompt_token_ids) - start]:
            self._name_tokens(entry)
            known.append(entry)

    def take_output(self) -> RequestOutput | None:
        """What the user should see now, if anything. Later tokens do not change it."""
        output = self.peek_output()
        if output is not None:
            self.mark_seen()
        return output

    def peek_output(self) -> RequestOutput | None:
        """The first half of `take_output`, which changes nothing."""
        if not self._changed or (self._unfinished and (self._is_final_only or self._is_scoring())):
            return None
        if self._is_delta:
            outputs = [self._completions[index].snapshot() for index in sorted(self._changed)]
        else:
            outputs = [completion.snapshot() for completion in self._completions]
        return RequestOutput(
            self.request_id,
            self.prompt,
            self.prompt_token_ids,
            self._prompt_logprobs,
            outputs,
            not self._unfinished,
            self.num_cached_tokens,
            self._first_token_time,
            *self.num_cached_below,
            self.error,
        )

    def mark_seen(self) -> None:
        """The second half of `take_output`."""
        if self._is_delta:
            for index in self._changed:
                self._completions[index].clear()
            self._prompt_logprobs = None
        self._changed.clear()

    def put_back(self, output: RequestOutput) -> None:
        """Undo `mark_seen`, however far it came, for the latest output. No token came since."""
        self._prompt_logprobs = output.prompt_logprobs
        for part in output.outputs:
            self._completions[part.index].restore(part)
            self._changed.add(part.index)

    def _is_scoring(self) -> bool:
        """Sample 0 scores the prompt, and another may have its first token sooner."""
        known = self._prompt_logprobs
        return known is not None and len(known) < len(self.prompt_token_ids)

    def _name_tokens(self, entry: dict[int, Logprob], *, is_at_start: bool = False) -> None:
        if self._vocabulary is not None:
            spell = self._vocabulary.opening_bytes if is_at_start else self._vocabulary.token_bytes
            for token_id, logprob in entry.items():
                logprob.decoded_token = spell(token_id).decode(errors="replace")


class _Completion:
    """`_pieces`, `_token_ids` and `_logprobs` hold what no delta has taken yet."""

    def __init__(
        self,
        index: int,
        prompt_token_ids: Sequence[int],
        params: SamplingParams,
        vocabulary: Vocabulary | None,
        specials: SpecialStops,
    ) -> None:
        self.index = index
        self.finish_reason: str | None = None
        self._stop_reason: int | str | None = None
        self._params = params
        self._num_text_tokens = 0  # all but an ending token
        self._pieces: list[str] = []  # adding to a string would copy all of it for each token
        self._token_ids: list[int] = []
        self._logprobs: list[dict[int, Logprob]] = []
        self._cumulative_logprob = 0.0
        self._detokenizer: Detokenizer | None = None
        if vocabulary is not None:
            skips = params.skip_special_tokens
            self._detokenizer = Detokenizer(vocabulary, prompt_token_ids, skip_special_tokens=skips)
        self._is_streamed = (
            bool(params.stop)
            or params.logprobs is not None
            or params.output_kind is not RequestOutputKind.FINAL_ONLY
        )
        self._special_texts = specials.texts
        self._stops: StopStrings | SpecialStopStrings | None = None
        if params.stop:
            include = params.include_stop_str_in_output
            self._stops = (
                SpecialStopStrings(params.stop, specials.stops, include=include)
                if specials.stops
                else StopStrings(params.stop, include=include)
            )

    @property
    def is_at_start(self) -> bool:
        """Whether the next token would be the first of a text."""
        return self._detokenizer is not None and self._detokenizer.is_at_start

    def append(
        self, token_id: int, finish_reason: str | None, logprobs: dict[int, Logprob] | None
    ) -> None:
        self._token_ids.append(token_id)
        if logprobs is not None:
            self._logprobs.append(logprobs)
            self._cumulative_logprob += logprobs[token_id].logprob
        if finish_reason == "stop" and token_id in (self._params.stop_token_ids or ()):
            self._stop_reason = token_id
        if finish_reason != "stop" or self._params.include_stop_str_in_output:
            self._num_text_tokens += 1
            if self._is_streamed and self._detokenizer:
                if token_id in self._special_texts:
                    self._add_text(self._detokenizer.flush())
                    self._add_text(Hidden(self._special_texts[token_id]))
                else:
                    self._add_text(self._detokenizer.add(token_id))
        if finish_reason is not None and self.finish_reason is None:
            self.finish(finish_reason)

    def finish(self, finish_reason: str) -> None:
        self.finish_reason = finish_reason
        if self._detokenizer and self._is_streamed:
            self._add_text(self._detokenizer.flush())
        elif self._detokenizer:
            self._pieces = [self._detokenizer.decode_all(self._token_ids[: self._num_text_tokens])]
        if self._stops:
            self._pieces.append(self._stops.flush())

    def cut_short(self, finish_reason: str) -> None:
        """End without another token. An interrupted `append` may have left half of its work."""
        if self._params.logprobs is not None:
            del self._token_ids[len(self._logprobs) :]
        self.finish(finish_reason)
        self.finish_reason, self._stop_reason = finish_reason, None

    def snapshot(self) -> CompletionOutput:
        is_scored = self._params.logprobs is not None
        if len(self._pieces) != 1:
            self._pieces = ["".join(self._pieces)]
        return CompletionOutput(
            self.index,
            self._pieces[0],
            self._token_ids.copy(),
            self._cumulative_logprob if is_scored else None,
            self._logprobs.copy() if is_scored else None,
            self.finish_reason,
            self._stop_reason,
        )

    def clear(self) -> None:
        self._pieces.clear()
        self._token_ids.clear()
        self._logprobs.clear()

    def restore(self, snapshot: CompletionOutput) -> None:
        self._pieces = [snapshot.text]
        self._token_ids = snapshot.token_ids
        self._logprobs = snapshot.logprobs or []

    def _add_text(self, piece: str) -> None:
        if self._stops:
            piece = self._stops.add(piece, may_stop=self._num_text_tokens > self._params.min_tokens)
            if self._stops.matched is not None:
                self.finish_reason, self._stop_reason = "stop", self._stops.matched
        self._pieces.append(piece)
