"""The child's side of the link: an engine for the app, whose work is done by the parent."""

import asyncio
import functools
import itertools
import socket
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pagedkv.engine.async_engine import AsyncLLMEngine
from pagedkv.engine.chat.reader import ChatReader
from pagedkv.engine.prompts import PromptType
from pagedkv.engine.sampling import RequestOutputKind, SamplingParams
from pagedkv.engine.stats import EngineStats
from pagedkv.engine.stream import OutputStream, copy_of, wake
from pagedkv.engine.tokenizer_threads import TokenizerThreads, size_of
from pagedkv.errors import EngineStoppedError, PagedKVError
from pagedkv.server.process.link import Link
from pagedkv.server.process.packing import Packed, Prompts, unpack

LOST = "the engine's process has ended"


class Description(NamedTuple):
    """All that the child needs to know of an engine before the first call."""

    tokenizer: Any
    chats: ChatReader
    max_model_len: int
    defaults: SamplingParams
    stats: EngineStats

    @classmethod
    def of(cls, engine: AsyncLLMEngine) -> "Description":
        chats, defaults = engine._engine._intake.chats, engine.get_default_sampling_params()
        return cls(engine.get_tokenizer(), chats, engine.max_model_len, defaults, engine.stats())


class RemotePin(NamedTuple):
    engine: "RemoteEngine"
    key: int
    num_tokens: int

    @property
    def active(self) -> bool:
        """As it was when the latest pin was made."""
        return self.key in self.engine._active_pins

    def release(self) -> None:
        self.engine._cancel(self.key)


class _Reading(NamedTuple):
    stream: OutputStream
    prompts: Prompts


class RemoteEngine:
    """A `ServedEngine` for the event loop that calls `connect`."""

    def __init__(self, description: Description) -> None:
        self._description = description
        self._stats = description.stats
        self._is_lost = False
        self._tokenizers = TokenizerThreads()
        self._keys = itertools.count()
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._readings: dict[int, _Reading] = {}
        self._active_pins: set[int] = set()

    @property
    def max_model_len(self) -> int:
        return self._description.max_model_len

    def get_tokenizer(self) -> Any:
        return self._description.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        return self._description.defaults.clone()

    async def connect(self, end: socket.socket, on_lost: Callable[[], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._link = await Link.open(end)
        self._listening = asyncio.create_task(self._listen(on_lost))

    async def submit(
        self, prompts: Mapping[str, PromptType], sampling_params: SamplingParams, *, priority: int
    ) -> OutputStream:
        key = next(self._keys)
        stream = OutputStream(
            len(prompts),
            is_delta=sampling_params.output_kind is RequestOutputKind.DELTA,
            on_close=functools.partial(self._cancel, key),
        )
        self._readings[key] = _Reading(stream, {})
        await self._ask("submit", key, prompts, sampling_params, priority)
        return stream

    async def chat_prompt(
        self, messages: Sequence[Mapping[str, Any]], *, chat_template_kwargs: Mapping[str, Any]
    ) -> dict[str, Any]:
        read = functools.partial(self._description.chats.read, messages, chat_template_kwargs)
        size = size_of(messages, chat_template_kwargs)
        return await asyncio.wrap_future(self._tokenizers.submit(read, size))

    async def pin(self, prompt: PromptType, ttl: float) -> RemotePin:
        key = next(self._keys)
        num_tokens, self._active_pins = await self._ask("pin", key, prompt, ttl)
        return RemotePin(self, key, num_tokens)

    async def check_health(self) -> None:
        """It asks, so that an engine whose process hangs does not pass for healthy."""
        await self._ask("check_health", next(self._keys))

    def stats(self) -> EngineStats:
        return self._stats

    def shutdown(self) -> None:
        """Any thread may call it. It does not wait."""
        self._loop.call_soon_threadsafe(self._link.send, "shutdown")

    def on_stats(self, stats: EngineStats) -> None:
        self._stats = stats

    def on_answer(self, key: int, value: Any) -> None:
        if (answer := self._answers.pop(key, None)) is not None and not answer.cancelled():
            answer.set_result(value)

    def on_error(self, key: int, error: PagedKVError) -> None:
        self.on_answer(key, error)
        if (reading := self._readings.pop(key, None)) is not None:
            wake([reading.stream.fail(error)])

    def on_outputs(self, outputs: list[tuple[int, Packed]]) -> None:
        waiters = []
        for key, packed in outputs:
            if (reading := self._readings.get(key)) is not None:
                output = unpack(packed, reading.prompts)
                waiters.append(reading.stream.put(output))
                if not reading.stream.is_running:
                    del self._readings[key]
        wake(waiters)

    async def _ask(self, name: str, key: int, *arguments: Any) -> Any:
        try:
            if self._is_lost:
                raise EngineStoppedError(LOST)
            self._link.send(name, key, *arguments)
            self._answers[key] = self._loop.create_future()
            answer = await self._answers[key]
        except BaseException:
            self._cancel(key)
            raise
        if isinstance(answer, PagedKVError):
            raise copy_of(answer)
        return answer

    def _cancel(self, key: int) -> None:
        self._answers.pop(key, None)
        self._readings.pop(key, None)
        self._link.send("cancel", key)

    async def _listen(self, on_lost: Callable[[], None]) -> None:
        try:
            await self._link.listen(self)
        finally:
            self._is_lost = True
            for key in [*self._answers, *self._readings]:
                self.on_error(key, EngineStoppedError(LOST))
            on_lost()
