"""Generate for a batch of prompts and wait for all of them."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from tqdm.auto import tqdm

from pagedkv.engine.llm_engine import EngineStats, LLMEngine
from pagedkv.engine.outputs import RequestOutput
from pagedkv.engine.prompts import PromptType, as_batch
from pagedkv.engine.request import Request
from pagedkv.engine.sampling import RequestOutputKind, SamplingParams
from pagedkv.errors import InvalidArgumentError

Conversation = Sequence[Mapping[str, Any]]
ParamsType = SamplingParams | Sequence[SamplingParams] | None
Result = TypeVar("Result")


class LLM:
    """An `LLMEngine` for offline work. docs/engine.md lists the options."""

    def __init__(self, model: Any, **options: Any) -> None:
        self.llm_engine = LLMEngine(model, **options)
        self._ids = itertools.count()

    def generate(
        self,
        prompts: PromptType | Iterable[PromptType],
        sampling_params: ParamsType = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """One finished output for each prompt, in order. All are checked before any runs."""
        if self.llm_engine.has_unfinished_requests():  # their outputs would be lost
            raise InvalidArgumentError("llm_engine has unfinished requests: finish or abort them")
        batch = as_batch(prompts)
        params = _one_for_each(sampling_params, len(batch))
        requests = _each(
            "prompts", len(batch), lambda index: self._make_request(batch[index], params[index])
        )
        try:
            # Those that may run longest start first, so that fewer steps run nearly empty.
            for request in sorted(requests, key=lambda item: -(item.params.max_tokens or math.inf)):
                self.llm_engine.submit(request)
            return self._run(requests, use_tqdm)
        except BaseException:
            self.llm_engine.abort_request(request.request_id for request in requests)
            raise

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: ParamsType = None,
        *,
        use_tqdm: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """The next message of one conversation, or of each in a list."""
        is_many = (
            isinstance(messages, Sequence) and messages and isinstance(messages[0], list | tuple)
        )
        chats: Any = messages if is_many else [messages]
        prompts = _each(
            "conversations",
            len(chats),
            lambda index: self.llm_engine.chat_prompt(
                chats[index], chat_template_kwargs=chat_template_kwargs
            ),
        )
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm)

    def get_tokenizer(self) -> Any:
        """The transformers tokenizer, or `None` for a model that has none."""
        return self.llm_engine.get_tokenizer()

    def reset_prefix_cache(self) -> None:
        """Forget every cached prefix."""
        self.llm_engine.reset_prefix_cache()

    def stats(self) -> EngineStats:
        return self.llm_engine.stats()

    def shutdown(self) -> None:
        """Give the device's memory back."""
        self.llm_engine.shutdown()

    def _make_request(self, prompt: PromptType, params: Any) -> Request:
        if isinstance(params, SamplingParams):
            params = params.clone()
            params.output_kind = RequestOutputKind.FINAL_ONLY
        return self.llm_engine.make_request(str(next(self._ids)), prompt, params)

    def _run(self, requests: list[Request], use_tqdm: bool) -> list[RequestOutput]:
        finished: dict[str, RequestOutput] = {}
        with tqdm(
            total=len(requests), desc="Generating", unit="prompt", disable=not use_tqdm
        ) as bar:
            while self.llm_engine.has_unfinished_requests():
                for output in self.llm_engine.step():
                    finished[output.request_id] = output
                    bar.update()
        return [finished[request.request_id] for request in requests]


def _one_for_each(params: ParamsType, count: int) -> Sequence[Any]:
    if params is None:
        params = SamplingParams()
    if not isinstance(params, list | tuple):
        return [params] * count
    if len(params) != count:
        raise InvalidArgumentError(
            f"sampling_params has {len(params)} entries, but there are {count} prompts"
        )
    return params


def _each(name: str, count: int, make: Callable[[int], Result]) -> list[Result]:
    """`make` for every index, with the index added to the message of a refusal."""
    results = []
    for index in range(count):
        try:
            results.append(make(index))
        except InvalidArgumentError as error:
            raise type(error)(f"{name}[{index}]: {error}") from None
    return results
