"""What the server asks of an engine. `AsyncLLMEngine` has it all, and says what each part does."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from pagedkv.engine.prompts import PromptType
from pagedkv.engine.sampling import SamplingParams
from pagedkv.engine.stats import EngineStats
from pagedkv.engine.stream import OutputStream


class ServedPin(Protocol):
    @property
    def num_tokens(self) -> int: ...

    @property
    def active(self) -> bool: ...

    def release(self) -> None: ...


@runtime_checkable
class ServedEngine(Protocol):
    @property
    def max_model_len(self) -> int: ...

    def get_tokenizer(self) -> Any: ...

    def get_default_sampling_params(self) -> SamplingParams: ...

    async def submit(
        self, prompts: Mapping[str, PromptType], sampling_params: SamplingParams, *, priority: int
    ) -> OutputStream: ...

    async def chat_prompt(
        self, messages: Sequence[Mapping[str, Any]], *, chat_template_kwargs: Mapping[str, Any]
    ) -> dict[str, Any]: ...

    async def pin(self, prompt: PromptType, ttl: float) -> ServedPin: ...

    async def check_health(self) -> None: ...

    def stats(self) -> EngineStats: ...

    def shutdown(self) -> None: ...
