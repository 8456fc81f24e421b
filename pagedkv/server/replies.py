"""Turn the engine's outputs into OpenAI's objects: a chunk for each delta, or one for all."""

import abc
import time
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

from pagedkv.engine.outputs import CompletionOutput, RequestOutput
from pagedkv.server.bodies import Body, ChatBody, CompletionBody
from pagedkv.server.logprobs import Spelling, TextLogprobs, chat_logprobs

Json = dict[str, Any]


class Reply(abc.ABC):
    """The answer to one HTTP request. Choice `i * n + j` is completion j of prompt i."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: Body, num_prompts: int, model_name: str, spelling: Spelling) -> None:
        self._common = body
        self._spelling = spelling
        reply_id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._head = {"id": reply_id, "created": int(time.time()), "model": model_name}
        self.request_ids = {f"{reply_id}-{index}": index for index in range(num_prompts)}
        self._first_outputs: dict[str, RequestOutput] = {}
        self._begun_choices: set[int] = set()
        self._num_prompt_tokens = self._num_cached_tokens = self._num_completion_tokens = 0

    def whole(self, finals: Iterable[RequestOutput]) -> Json:
        outputs = sorted(map(self._note, finals), key=lambda o: self.request_ids[o.request_id])
        choices = [self._choice(output, each) for output in outputs for each in output.outputs]
        return self._head | {
            "object": self.whole_object,
            "choices": choices,
            "usage": self._usage(),
        }

    def chunks(self, delta: RequestOutput) -> Iterator[Json]:
        first, options = self._note(delta), self._common.stream_options
        for completion in delta.outputs:
            chunk = self._chunk([self._choice(first, completion)])
            if options.include_usage:
                chunk["usage"] = self._usage() if options.continuous_usage_stats else None
            yield chunk

    def last_chunks(self) -> Iterator[Json]:
        if self._common.stream_options.include_usage:
            yield self._chunk([]) | {"usage": self._usage()}

    @abc.abstractmethod
    def _content(
        self, index: int, first: RequestOutput, completion: CompletionOutput, *, begins: bool
    ) -> Json:
        """The text and logprobs of choice `index`. `first` is its request's first output."""

    def _note(self, delta: RequestOutput) -> RequestOutput:
        first = self._first_outputs.setdefault(delta.request_id, delta)
        if first is delta:
            self._num_prompt_tokens += len(delta.prompt_token_ids)
            self._num_cached_tokens += delta.num_cached_tokens
        self._num_completion_tokens += sum(len(each.token_ids) for each in delta.outputs)
        return first

    def _choice(self, first: RequestOutput, completion: CompletionOutput) -> Json:
        index = self.request_ids[first.request_id] * self._common.n + completion.index
        begins = index not in self._begun_choices
        self._begun_choices.add(index)
        choice = {
            "index": index,
            **self._content(index, first, completion, begins=begins),
            "finish_reason": completion.finish_reason,
            "stop_reason": completion.stop_reason,
        }
        if self._common.return_token_ids:
            choice["token_ids"] = completion.token_ids
            choice["prompt_token_ids"] = first.prompt_token_ids if begins else None
        return choice

    def _chunk(self, choices: list[Json]) -> Json:
        return self._head | {"object": self.chunk_object, "choices": choices}

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": self._num_completion_tokens,
            "total_tokens": self._num_prompt_tokens + self._num_completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._num_cached_tokens},
        }


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(
        self, body: CompletionBody, num_prompts: int, model_name: str, spelling: Spelling
    ) -> None:
        super().__init__(body, num_prompts, model_name, spelling)
        self._body = body
        self._logprobs: dict[int, TextLogprobs] = {}

    def _note(self, delta: RequestOutput) -> RequestOutput:
        if self._body.only_echoes:  # the engine always makes a token
            delta.outputs = [
                CompletionOutput(each.index, "", [], finish_reason="length")
                for each in delta.outputs
            ]
        return super()._note(delta)

    def _content(
        self, index: int, first: RequestOutput, completion: CompletionOutput, *, begins: bool
    ) -> Json:
        text, token_ids = completion.text, completion.token_ids
        scores: list[Any] = completion.logprobs or []
        if begins and self._body.echo:
            text = (first.prompt or self._spelling.text(first.prompt_token_ids)) + text
            token_ids = first.prompt_token_ids + token_ids
            scores = (first.prompt_logprobs or []) + scores
        if self._body.logprobs is None:
            return {"text": text, "logprobs": None}
        if begins:
            self._logprobs[index] = TextLogprobs(self._spelling)
        return {"text": text, "logprobs": self._logprobs[index].next_chunk(token_ids, scores)}


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, model_name: str, spelling: Spelling) -> None:
        super().__init__(body, 1, model_name, spelling)
        self._body = body

    def _content(
        self, index: int, first: RequestOutput, completion: CompletionOutput, *, begins: bool
    ) -> Json:
        message = ({"role": "assistant"} if begins else {}) | {"content": completion.text}
        logprobs = None
        if completion.logprobs is not None:
            logprobs = chat_logprobs(
                self._spelling, completion.token_ids, completion.logprobs, self._body.top_logprobs
            )
        return {"delta" if self._body.stream else "message": message, "logprobs": logprobs}
