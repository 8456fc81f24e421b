"""Generate for a batch of prompts and wait for all of them."""

import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from tqdm.auto import tqdm

from pagedkv.cache.events import KVEvent
from pagedkv.cache.pins import Pin
from pagedkv.engine import keywords
from pagedkv.engine.chat.reply import REPLY, ReplyOptions
from pagedkv.engine.chat.template import template_options
from pagedkv.engine.engine_args import FromEngineArgs
from pagedkv.engine.llm_engine import LLMEngine, NamedTensors
from pagedkv.engine.outputs import RequestOutput
from pagedkv.engine.prompts import PromptType, as_batch
from pagedkv.engine.request import Request
from pagedkv.engine.sampling import RequestOutputKind, SamplingParams
from pagedkv.engine.sampling.params import own_copy
from pagedkv.engine.stats import EngineStats
from pagedkv.errors import InvalidArgumentError

Conversation = Sequence[Mapping[str, Any]]
ParamsType = SamplingParams | Sequence[SamplingParams] | None
ProgressType = bool | Callable[..., Any]  # such as a partial of tqdm
Result = TypeVar("Result")


class LLM(FromEngineArgs):
    """An `LLMEngine` for offline work. docs/engine.md lists the options."""

    def __init__(self, model: Any, **options: Any) -> None:
        self.llm_engine = LLMEngine(model, **options)
        self._ids = itertools.count()
        self._abandoned: list[Request] = []  # until they are aborted, which Ctrl-C can cut short

    def generate(
        self,
        prompts: PromptType | Iterable[PromptType],
        sampling_params: ParamsType = None,
        *,
        use_tqdm: ProgressType = True,
        priority: Sequence[int] | None = None,
        **unsupported: Any,
    ) -> list[RequestOutput]:
        """One finished output for each prompt, in order. All are checked before any runs."""
        keywords.take_known("keyword", unsupported, (), keywords.GENERATE)
        self._abort_abandoned()
        if self.llm_engine.has_unfinished_requests():  # their outputs would be lost
            raise InvalidArgumentError("llm_engine has unfinished requests: finish or abort them")
        batch = as_batch(prompts)
        params = SamplingParams() if sampling_params is None else sampling_params
        each_params = _one_for_each("sampling_params", params, len(batch))
        priorities = _one_for_each("priority", 0 if priority is None else priority, len(batch))
        requests = _each(
            "prompts",
            len(batch),
            lambda index: self._make_request(batch[index], each_params[index], priorities[index]),
        )
        try:
            # Those that may run longest start first, so that fewer steps run nearly empty.
            for request in sorted(requests, key=_most_tokens, reverse=True):
                self.llm_engine.submit(request)
            return self._run(requests, use_tqdm)
        except BaseException:
            self._abandoned = requests
            self._abort_abandoned()
            raise

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: ParamsType = None,
        *,
        use_tqdm: ProgressType = True,
        priority: Sequence[int] | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        parse: bool = False,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
        **unsupported: Any,
    ) -> list[RequestOutput]:
        """The next message of one conversation, or of each in a list.

        With `parse`, or any option after it, each completion has a `message` as from the server.
        """
        keywords.take_known("keyword", unsupported, (), keywords.CHAT)
        options = template_options(
            chat_template_kwargs,
            chat_template=chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
        )
        is_many = (
            isinstance(messages, Sequence) and messages and isinstance(messages[0], list | tuple)
        )
        chats: Any = messages if is_many else [messages]
        parsing: dict[str, Any] = {
            "tool_choice": tool_choice,
            "parallel_tool_calls": parallel_tool_calls,
            "tool_call_parser": tool_call_parser,
            "reasoning_parser": reasoning_parser,
        }
        parsing = {name: value for name, value in parsing.items() if value is not None}
        if parse or parsing:
            reply = ReplyOptions(**{"reasoning_parser": "auto", **parsing}, enforces_strict=True)
            generate = functools.partial(self.generate, use_tqdm=use_tqdm, priority=priority)
            return self._parsed_chat(chats, sampling_params, options, reply, generate)
        prompts = _each(
            "conversations",
            len(chats),
            lambda index: self.llm_engine.chat_prompt(chats[index], chat_template_kwargs=options),
        )
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm, priority=priority)

    def get_tokenizer(self) -> Any:
        """The transformers tokenizer, or `None` for a model that has none."""
        return self.llm_engine.get_tokenizer()

    def get_default_sampling_params(self) -> SamplingParams:
        """What a request gets for each value that it does not give."""
        return self.llm_engine.get_default_sampling_params()

    def reset_prefix_cache(self, reset_running_requests: bool = False, **unsupported: Any) -> bool:
        """Forget every cached prefix, and return `True`."""
        return self.llm_engine.reset_prefix_cache(reset_running_requests, **unsupported)

    def count_cached_tokens(self, prompt: PromptType) -> int:
        """The hit that `prompt` would get now, over all tiers."""
        return self.llm_engine.count_cached_tokens(prompt)

    def take_kv_events(self) -> list[KVEvent]:
        """The blocks that each tier has gained and lost since the last call."""
        return self.llm_engine.take_kv_events()

    def pin(self, prompt: PromptType, ttl: float | None = None) -> Pin:
        """Compute what is missing of the prompt's whole blocks, and keep them from eviction."""
        return self.llm_engine.pin(prompt, ttl)

    def export_kv(self, prompt: PromptType, path: str | os.PathLike[str]) -> int:
        """Write the K and V of the prompt's whole blocks to a file, and count their tokens."""
        return self.llm_engine.export_kv(prompt, path)

    def import_kv(self, path: str | os.PathLike[str]) -> int:
        """Put a file of `export_kv` into the prefix cache, and count its tokens."""
        return self.llm_engine.import_kv(path)

    def load_weights(self, named_tensors: NamedTensors) -> None:
        """Overwrite weights in place, and forget all K and V. A refusal changes nothing."""
        self.llm_engine.load_weights(named_tensors)

    def sleep(self, level: int = 1) -> None:
        """Give back the pool's memory, and at level 2 the weights' too, until `wake_up`."""
        self.llm_engine.sleep(level)

    def wake_up(self) -> None:
        self.llm_engine.wake_up()

    def is_sleeping(self) -> bool:
        return self.llm_engine.is_sleeping()

    def stats(self) -> EngineStats:
        return self.llm_engine.stats()

    def shutdown(self) -> None:
        """Give the device's memory back."""
        self.llm_engine.shutdown()

    def _parsed_chat(
        self,
        chats: Sequence[Conversation],
        sampling_params: ParamsType,
        options: dict[str, Any],
        reply: ReplyOptions,
        generate: Callable[[Any, Any], list[RequestOutput]],
    ) -> list[RequestOutput]:
        given = SamplingParams() if sampling_params is None else sampling_params
        each_params = _one_for_each("sampling_params", given, len(chats))

        def prepare(index: int) -> tuple[Any, ...]:
            params = own_copy(each_params[index])
            wanted = {REPLY: dataclasses.replace(reply, answer=params.structured_outputs)}
            prompt = self.llm_engine.chat_prompt(
                chats[index], chat_template_kwargs=options | wanted
            )
            form = prompt.pop(REPLY)
            return prompt, form.sampling_params(params), form

        prompts, params, forms = zip(*_each("conversations", len(chats), prepare), strict=True)
        outputs = generate(prompts, params)
        for output, form in zip(outputs, forms, strict=True):
            for each in output.outputs:
                each.message, each.finish_reason = form.parse(each.text, each.finish_reason)
        return outputs

    def _abort_abandoned(self) -> None:
        self.llm_engine.abort_request(request.request_id for request in self._abandoned)
        self._abandoned = []

    def _make_request(self, prompt: PromptType, params: Any, priority: int) -> Request:
        if isinstance(params, SamplingParams):
            params = params.clone()
            params.output_kind = RequestOutputKind.FINAL_ONLY
        return self.llm_engine.make_request(str(next(self._ids)), prompt, params, priority=priority)

    def _run(self, requests: list[Request], use_tqdm: ProgressType) -> list[RequestOutput]:
        finished: dict[str, RequestOutput] = {}
        make_bar = use_tqdm if callable(use_tqdm) else functools.partial(tqdm, disable=not use_tqdm)
        with make_bar(total=len(requests), desc="Generating", unit="prompt") as bar:
            while self.llm_engine.has_unfinished_requests():
                for output in self.llm_engine.step():
                    finished[output.request_id] = output
                    bar.update()
        return [finished[request.request_id] for request in requests]


def _most_tokens(request: Request) -> float:
    return math.inf if request.params.max_tokens is None else request.params.max_tokens


def _one_for_each(name: str, given: Any, count: int) -> Sequence[Any]:
    if not isinstance(given, list | tuple | range):
        return [given] * count
    if len(given) != count:
        raise InvalidArgumentError(
            f"{name} has {len(given)} entries, but there are {count} prompts"
        )
    return given


def _each(name: str, count: int, make: Callable[[int], Result]) -> list[Result]:
    """`make` for every index, with the index added to the message of a refusal."""
    results = []
    for index in range(count):
        try:
            results.append(make(index))
        except InvalidArgumentError as error:
            raise type(error)(f"{name}[{index}]: {error}") from None
    return results
