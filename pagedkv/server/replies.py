"""Turn the engine's outputs into OpenAI's objects: a chunk for each delta, or one for all.

The long lists in them are lazy, so each object must be written before the next is asked for.
"""

import abc
import collections
import dataclasses
import functools
import itertools
import time
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

import anyio.to_thread

from pagedkv.engine.chat.pieces import REASONING, fields_of
from pagedkv.engine.chat.reply import ReplyFormat, ReplyParser
from pagedkv.engine.outputs import CompletionOutput, RequestOutput
from pagedkv.engine.sampling import SamplingParams
from pagedkv.engine.text.alignment import Aligner
from pagedkv.engine.text.stop import SpecialStops, special_stops
from pagedkv.engine.text.vocabulary import Vocabulary
from pagedkv.server.bodies import Body, ChatBody, CompletionBody
from pagedkv.server.encoding import EventTemplate, LazyList, to_event
from pagedkv.server.errors import error_body
from pagedkv.server.logprobs import (
    Echo,
    Scored,
    ScoredChoice,
    chat_logprobs,
    echo_of,
    prompt_logprobs,
    text_logprobs,
)

Json = dict[str, Any]
NO_ECHO = Echo("", [])
DONE = b"data: [DONE]\n\n"


class Reply(abc.ABC):
    """The answer to one HTTP request, and what the engine is asked for it."""

    prompts: dict[str, Json]  # by request id
    params: SamplingParams
    num_pinned_tokens: int | None = None  # known after the last output, if any were asked for

    @abc.abstractmethod
    async def note(self, output: RequestOutput) -> None:
        """Each output comes here before it goes to `whole` or `events`."""

    @abc.abstractmethod
    def whole(self) -> Json: ...

    @abc.abstractmethod
    def events(self, delta: RequestOutput) -> Iterator[bytes]: ...

    def plain_event(self, delta: RequestOutput) -> bytes | None:
        """A faster way to all of `events`, if there is one."""
        return None

    @abc.abstractmethod
    def last_events(self) -> Iterator[bytes]: ...

    @abc.abstractmethod
    def error_events(self, error: Exception) -> Iterator[bytes]:
        """In place of `last_events`."""

    def _pinned(self) -> Json:
        return {} if self.num_pinned_tokens is None else {"pinned_tokens": self.num_pinned_tokens}


class ChoicesReply(Reply):
    """Choice `i * n + j` is completion j of prompt i."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(
        self, body: Body, prompts: list[Json], model_name: str, vocabulary: Vocabulary | None
    ) -> None:
        self._common = body
        self._vocabulary = vocabulary
        reply_id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._head = {"id": reply_id, "created": int(time.time()), "model": model_name}
        self._positions = {f"{reply_id}-{index}": index for index in range(len(prompts))}
        self.prompts = dict(zip(self._positions, prompts, strict=True))
        self.params = body.params()
        self._first_outputs: dict[str, RequestOutput] = {}
        self._begun_choices: set[int] = set()
        self._scored: dict[int, ScoredChoice] = {}
        self._echoes: dict[str, Echo] = {}
        self._num_prompt_tokens = self._num_cached_tokens = self._num_completion_tokens = 0
        # Whether nothing but text changes between a choice's first event and its last.
        self._is_plain = self.params.logprobs is None and not (
            body.return_token_ids or body.stream_options.continuous_usage_stats
        )
        self._templates: dict[int, EventTemplate] = {}

    async def note(self, output: RequestOutput) -> None:
        if self._first_outputs.setdefault(output.request_id, output) is output:
            self._num_prompt_tokens += len(output.prompt_token_ids)
            self._num_cached_tokens += output.num_cached_tokens

    def whole(self) -> Json:
        finals = [self._first_outputs[request_id] for request_id in self._positions]
        completions = [(final, each) for final in finals for each in final.outputs]
        self._num_completion_tokens = sum(len(each.token_ids) for _, each in completions)
        return self._head | {
            "object": self.whole_object,
            "choices": LazyList(itertools.starmap(self._choice, completions)),
            "usage": self._usage(),
        }

    def events(self, delta: RequestOutput) -> Iterator[bytes]:
        for completion in self._in_chunks(delta):
            self._num_completion_tokens += len(completion.token_ids)
            yield from to_event(self._chunk_of(delta.request_id, completion))

    def plain_event(self, delta: RequestOutput) -> bytes | None:
        if not self._is_plain or len(delta.outputs) != 1:
            return None
        [part], request_id = delta.outputs, delta.request_id
        index = self._positions[request_id] * self.params.n + part.index
        if part.finish_reason is not None or index not in self._begun_choices:
            return None
        if index not in self._templates:
            self._templates[index] = EventTemplate(
                lambda text: self._chunk_of(request_id, CompletionOutput(part.index, text, []))
            )
        self._num_completion_tokens += len(part.token_ids)
        return self._templates[index].fill(part.text)

    def last_events(self) -> Iterator[bytes]:
        if self._common.stream_options.include_usage:
            yield from to_event(self._chunk([]) | {"usage": self._usage()})
        yield DONE

    def error_events(self, error: Exception) -> Iterator[bytes]:
        yield from to_event(error_body(error))
        yield DONE

    def _in_chunks(self, delta: RequestOutput) -> Iterable[CompletionOutput]:
        """What each of the chunks for `delta` holds."""
        return delta.outputs

    @abc.abstractmethod
    def _content(
        self, part: CompletionOutput, echo: str, tokens: Iterable[Scored] | None, *, begins: bool
    ) -> Json:
        """A choice's text, logprobs and finish reason, in the layout of the endpoint."""

    def _choice(self, first: RequestOutput, completion: CompletionOutput) -> Json:
        index = self._positions[first.request_id] * self.params.n + completion.index
        begins = index not in self._begun_choices
        self._begun_choices.add(index)
        echo = self._echoes.get(first.request_id, NO_ECHO) if begins else NO_ECHO
        tokens: Iterable[Scored] | None = None
        token_ids: list[int] | LazyList = completion.token_ids
        if self.params.logprobs is not None:
            if begins:
                self._scored[index] = ScoredChoice(self._aligner(first), offset=len(echo.text))
            tokens = self._scored[index].add(completion)
            if self._common.return_token_ids:  # they are held back with their logprobs
                tokens, copies = itertools.tee(tokens)
                token_ids = LazyList(token.token_id for token in copies)
            tokens = itertools.chain(echo.tokens, tokens)
        choice = {
            "index": index,
            **self._content(completion, echo.text, tokens, begins=begins),
            "stop_reason": completion.stop_reason,
        }
        if self._common.return_token_ids:
            choice["token_ids"] = token_ids
            choice["prompt_token_ids"] = first.prompt_token_ids if begins else None
        return choice

    def _prompt_logprobs(self, first: RequestOutput) -> Json:
        if self._common.prompt_logprobs is None:
            return {}
        return {"prompt_logprobs": prompt_logprobs(first.prompt_logprobs or ())}

    def _aligner(self, first: RequestOutput) -> Aligner | None:
        if self._vocabulary is None:
            return None
        starts_message = self.prompts[first.request_id].get("starts_message")
        continued = () if starts_message else first.prompt_token_ids
        return Aligner(self._vocabulary, continued, self.params, self._special_stops)

    @functools.cached_property
    def _special_stops(self) -> SpecialStops:
        return special_stops(self._vocabulary, self.params)

    def _chunk_of(self, request_id: str, completion: CompletionOutput) -> Json:
        chunk = self._chunk([self._choice(self._first_outputs[request_id], completion)])
        if (options := self._common.stream_options).include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        return chunk

    def _chunk(self, choices: list[Json]) -> Json:
        return self._head | {"object": self.chunk_object, "choices": choices}

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": self._num_completion_tokens,
            "total_tokens": self._num_prompt_tokens + self._num_completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._num_cached_tokens} | self._pinned(),
        }


class CompletionReply(ChoicesReply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(
        self, body: CompletionBody, model_name: str, vocabulary: Vocabulary | None
    ) -> None:
        super().__init__(body, body.prompts(), model_name, vocabulary)
        self._body = body

    async def note(self, output: RequestOutput) -> None:
        if self._body.echo and output.request_id not in self._echoes:
            shown = output
            if self._body.logprobs is None:
                shown = dataclasses.replace(output, prompt_logprobs=None)
            echo = await anyio.to_thread.run_sync(echo_of, self._vocabulary, shown)
            self._echoes[output.request_id] = echo
        await super().note(output)

    def _choice(self, first: RequestOutput, completion: CompletionOutput) -> Json:
        return super()._choice(first, completion) | self._prompt_logprobs(first)

    def _content(
        self, part: CompletionOutput, echo: str, tokens: Iterable[Scored] | None, *, begins: bool
    ) -> Json:
        logprobs = None if tokens is None else text_logprobs(self._vocabulary, tokens)
        return {"text": echo + part.text, "logprobs": logprobs, "finish_reason": part.finish_reason}


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(
        self,
        body: ChatBody,
        prompt: Json,
        form: ReplyFormat,
        model_name: str,
        vocabulary: Vocabulary | None,
    ) -> None:
        super().__init__(body, [prompt], model_name, vocabulary)
        self.params = form.sampling_params(self.params)
        self._body = body
        self._form = form
        self._is_plain &= not form.is_parsed
        self._parsers: dict[int, ReplyParser] = collections.defaultdict(form.parser)
        self._messages: list[tuple[Json, str | None]] = []  # of a reply that is not streamed

    async def note(self, output: RequestOutput) -> None:
        if self._form.is_parsed and not self._body.stream:
            self._messages = await anyio.to_thread.run_sync(
                lambda: [self._form.parse(each.text, each.finish_reason) for each in output.outputs]
            )
        await super().note(output)

    def whole(self) -> Json:
        [final] = self._first_outputs.values()
        return super().whole() | self._prompt_logprobs(final)

    def _in_chunks(self, delta: RequestOutput) -> Iterable[CompletionOutput]:
        """OpenAI's client needs the choices to begin in order, each with only its role."""
        if self._begun_choices:
            return delta.outputs
        return [CompletionOutput(index, "", []) for index in range(self.params.n)] + delta.outputs

    def _content(
        self, part: CompletionOutput, echo: str, tokens: Iterable[Scored] | None, *, begins: bool
    ) -> Json:
        message: Json = ({"role": "assistant"} if begins else {}) | {"content": part.text}
        finish_reason = part.finish_reason
        if self._messages:
            message, finish_reason = self._messages[part.index]
        elif self._form.is_parsed and not begins:
            message, finish_reason = self._parsed_delta(part)
        if REASONING in message:  # clients know one name or the other
            message["reasoning"] = message[REASONING]
        count = self._body.top_logprobs
        logprobs = None if tokens is None else chat_logprobs(self._vocabulary, tokens, count)
        key = "delta" if self._body.stream else "message"
        return {key: message, "logprobs": logprobs, "finish_reason": finish_reason}

    def _parsed_delta(self, part: CompletionOutput) -> tuple[Json, str | None]:
        parser = self._parsers[part.index]
        first = parser.num_calls
        delta = fields_of(parser.add(part.text, part.finish_reason))
        for index, call in enumerate(delta.get("tool_calls", ()), first):
            call["index"] = index
        return delta, parser.finish_reason
