"""The engine for asyncio programs. The event loop only ever passes messages::

event loop      submit                              read <-- wake
tokenisers          `-- tokenise --> start                     |
engine thread   ... step ... step ...  `-> step ... step ... put
"""

import asyncio
import functools
import os
import uuid
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from pagedkv.cache.events import KVEvent
from pagedkv.cache.pins import Pin
from pagedkv.engine import keywords
from pagedkv.engine.checks import is_integer
from pagedkv.engine.engine_args import FromEngineArgs
from pagedkv.engine.intake import checked_request_id
from pagedkv.engine.kv import Job
from pagedkv.engine.llm_engine import LLMEngine, NamedTensors
from pagedkv.engine.outputs import RequestOutput
from pagedkv.engine.prompts import PromptType
from pagedkv.engine.request import Request
from pagedkv.engine.sampling import RequestOutputKind, SamplingParams
from pagedkv.engine.sampling.params import own_copy
from pagedkv.engine.stats import EngineStats
from pagedkv.engine.stream import OutputStream, Sink
from pagedkv.engine.tokenizer_threads import ITEM_SIZE, TokenizerThreads, size_of
from pagedkv.engine.worker import Ticket, Worker
from pagedkv.errors import InvalidArgumentError

DEFAULT_MAX_QUEUE_SIZE = 4096

Result = TypeVar("Result")


class AsyncLLMEngine(FromEngineArgs):
    """An `LLMEngine` in a thread of its own, for any number of tasks and event loops.

    It takes `LLMEngine`'s options, and loads the model before it returns. `max_queue_size` is the
    most completions that may be unfinished at once, running or waiting. See docs/engine.md.
    """

    def __init__(self, model: Any, *, max_queue_size: int | None = None, **options: Any) -> None:
        if max_queue_size is None:
            max_queue_size = DEFAULT_MAX_QUEUE_SIZE
        if not is_integer(max_queue_size) or max_queue_size < 1:
            raise InvalidArgumentError(
                f"max_queue_size must be a positive integer, not {max_queue_size!r}"
            )
        self._engine = LLMEngine(model, **options)
        if (tokenizer := self._engine.get_tokenizer()) is not None:
            # The first call may change the tokenizer's settings, which no two threads may do.
            tokenizer.encode("a")
        self._tokenizers = TokenizerThreads()
        self._worker = Worker(self._engine, max_queue_size)
        weakref.finalize(self, self._worker.stop)  # also runs when the interpreter exits

    @property
    def max_model_len(self) -> int:
        """The most tokens that a prompt and its output may have together."""
        return self._engine.max_model_len

    def get_tokenizer(self) -> Any:
        """The transformers tokenizer, or `None` for a model that has none."""
        return self._engine.get_tokenizer()

    def get_default_sampling_params(self) -> SamplingParams:
        """What a request gets for each value that it does not give."""
        return self._engine.get_default_sampling_params()

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        priority: int = 0,
        **unsupported: Any,
    ) -> AsyncGenerator[RequestOutput, None]:
        """A request's outputs as they come. Cancelling or closing the iteration aborts it."""
        keywords.take_known("keyword", unsupported, (), keywords.ADD_REQUEST)
        prompts = {
            uuid.uuid4().hex if request_id is None else checked_request_id(request_id): prompt
        }
        with await self.submit(prompts, sampling_params, priority=priority) as stream:
            async for output in stream:
                yield output

    async def submit(
        self,
        prompts: Mapping[str, PromptType],
        sampling_params: SamplingParams | None = None,
        *,
        priority: int = 0,
    ) -> OutputStream:
        """Queue `{request_id: prompt}`, all or none, and return one stream of their outputs.

        Unlike `generate`, it raises a refusal before the caller has begun to read.
        """
        if not isinstance(prompts, Mapping) or not prompts:
            raise InvalidArgumentError("prompts must be a dict of one or more request_id: prompt")
        prompts, params = (
            dict(prompts),
            own_copy(SamplingParams() if sampling_params is None else sampling_params),
        )
        make = functools.partial(self._make_requests, prompts, params, priority)
        return await self._submit(prompts, params, make)

    async def chat_prompt(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """The prompt that asks for the next message of a conversation."""
        return await self._in_thread(
            lambda: self._engine.chat_prompt(messages, chat_template_kwargs=chat_template_kwargs),
            size_of(messages, chat_template_kwargs),
        )

    async def abort(self, request_ids: str | Iterable[str]) -> None:
        """End requests with `finish_reason="abort"`, and wait until their blocks are free."""
        is_many = isinstance(request_ids, Iterable) and not isinstance(request_ids, str)
        ids: Any = request_ids if is_many else [request_ids]
        await asyncio.wrap_future(self._worker.abort([checked_request_id(each) for each in ids]))

    async def reset_prefix_cache(
        self, reset_running_requests: bool = False, **unsupported: Any
    ) -> bool:
        """Forget every cached prefix, and return `True`, as `LLMEngine` does."""
        # Checked here, since an error in the engine's thread would stop it.
        keywords.take_known("keyword", unsupported, (), keywords.RESET)
        reset = functools.partial(self._engine.reset_prefix_cache, bool(reset_running_requests))
        await asyncio.wrap_future(self._worker.call(reset))
        return True

    async def count_cached_tokens(self, prompt: PromptType) -> int:
        """The hit that `prompt` would get now, over all tiers. It waits for no step."""
        read = self._engine._intake.prompts.read
        checked = await self._in_thread(lambda: read(prompt), _size(prompt))
        return await asyncio.to_thread(self._engine._keeper.count, checked)

    async def take_kv_events(self) -> list[KVEvent]:
        """The blocks that each tier has gained and lost since the last call."""
        return await self._ask(self._engine.take_kv_events)

    async def pin(self, prompt: PromptType, ttl: float | None = None) -> Pin:
        """Compute what is missing of the prompt's whole blocks, and keep them from eviction."""
        job = await self._in_thread(lambda: self._engine._pin_job(prompt, ttl), _size(prompt))
        try:
            return await self._run_job(job)
        except BaseException:  # cancelled, so nobody could release it
            job.abandon(Pin.release)
            raise

    async def export_kv(self, prompt: PromptType, path: str | os.PathLike[str]) -> int:
        """Write the K and V of the prompt's whole blocks to a file, and count their tokens."""
        from pagedkv.engine.kv import files

        target = files.checked_target(path)
        job = await self._in_thread(lambda: self._engine._export_job(prompt), _size(prompt))
        return await asyncio.to_thread(files.write, await self._run_job(job), target)

    async def import_kv(self, path: str | os.PathLike[str]) -> int:
        """Put a file of `export_kv` into the prefix cache, and count its tokens."""
        from pagedkv.engine.kv import files

        saved = await asyncio.to_thread(files.read, path)
        return await self._ask(lambda: self._engine._import(saved))

    async def load_weights(self, named_tensors: NamedTensors) -> None:
        """Overwrite weights in place, between two steps, and forget all K and V."""
        await self._ask(lambda: self._engine.load_weights(named_tensors))

    async def sleep(self, level: int = 1) -> None:
        """Give back the pool's memory, and at level 2 the weights' too. Running requests pause."""
        await self._ask(lambda: self._engine.sleep(level))

    async def wake_up(self) -> None:
        await self._ask(self._engine.wake_up)

    async def is_sleeping(self) -> bool:
        return self._engine.is_sleeping()

    async def check_health(self) -> None:
        """Raise `EngineStoppedError` if the engine has failed or has been shut down."""
        self._worker.check_health()

    def stats(self) -> EngineStats:
        """As they were after the last step. It never waits for the engine."""
        return self._worker.stats

    def shutdown(self) -> None:
        """Fail all requests, give the device's memory back, and end the threads.

        It waits for the step that is running. A second call does nothing.
        """
        self._worker.stop()
        self._tokenizers.shutdown()

    async def _submit(
        self,
        prompts: Mapping[str, PromptType],
        params: SamplingParams,
        make_requests: Callable[[], list[Request]],
    ) -> OutputStream:
        stream = OutputStream(
            len(prompts),
            is_delta=params.output_kind is RequestOutputKind.DELTA,
            on_close=lambda: self._worker.abandon(tickets),
        )
        tickets = await self._start(stream, prompts, params, make_requests)
        return stream

    async def _submit_to(
        self, sink: Sink, prompts: Mapping[str, PromptType], params: SamplingParams, priority: int
    ) -> Callable[[], None]:
        """`submit` with no copy of the arguments. It returns a function that aborts."""
        make = functools.partial(self._make_requests, prompts, params, priority)
        tickets = await self._start(sink, prompts, params, make)
        return functools.partial(self._worker.abandon, tickets)

    async def _start(
        self,
        sink: Sink,
        prompts: Mapping[str, PromptType],
        params: SamplingParams,
        make_requests: Callable[[], list[Request]],
    ) -> list[Ticket]:
        tickets = [Ticket(checked_request_id(request_id), params.n, sink) for request_id in prompts]
        self._worker.reserve(tickets)
        try:
            if (grammar := params.structured_outputs) is not None:  # so that no thread waits for it
                start = functools.partial(self._engine._masker.compile, grammar)
                await asyncio.wrap_future(await self._in_thread(start, 0))
            # Started from there, since a busy loop would come back to it long after.
            await self._in_thread(
                lambda: self._worker.start(tickets, make_requests()), _work_in(prompts, params)
            )
        except BaseException:
            self._worker.abandon(tickets)
            raise
        return tickets

    async def _run_job(self, job: Job[Result]) -> Result:
        if not await self._ask(lambda: self._engine._try_job(job)):
            name = uuid.uuid4().hex
            with await self._submit(
                {name: job.prompt}, SamplingParams(), lambda: [self._engine._request_for(job, name)]
            ) as stream:
                await anext(stream)
        return job.result()

    async def _ask(self, question: Callable[[], Result]) -> Result:
        return await asyncio.wrap_future(self._worker.ask(question))

    def _in_thread(self, function: Callable[[], Result], size: int) -> Awaitable[Result]:
        """No variable may hold the future: with its error's traceback, that would be a cycle."""

        def run() -> Result:
            self._worker.check_health()  # so that a shutdown need not wait for a backlog
            return function()

        try:
            return asyncio.wrap_future(self._tokenizers.submit(run, size))
        except RuntimeError:  # the pool has been shut down
            self._worker.check_health()
            raise

    def _make_requests(
        self, prompts: Mapping[str, PromptType], params: SamplingParams, priority: int
    ) -> list[Request]:
        requests = []
        for index, (request_id, prompt) in enumerate(prompts.items()):
            self._worker.check_health()
            try:
                request = self._engine.make_request(request_id, prompt, params, priority=priority)
            except InvalidArgumentError as error:
                if len(prompts) == 1:
                    raise
                raise type(error)(f"prompts[{index}]: {error}") from None
            requests.append(request)
        return requests


def _work_in(prompts: Mapping[str, PromptType], params: SamplingParams) -> int:
    each_prompt = ITEM_SIZE * params.n + size_of(
        params.stop, params.bad_words, params.allowed_token_ids
    )
    return size_of(*map(_to_be_read, prompts.values())) + each_prompt * len(prompts)


def _size(prompt: PromptType) -> int:
    return size_of(_to_be_read(prompt))


def _to_be_read(prompt: PromptType) -> object:
    """The text of a prompt that comes with its token ids is not tokenised again."""
    token_ids = prompt.get("prompt_token_ids") if isinstance(prompt, Mapping) else None
    return prompt if token_ids is None else token_ids
