"""The loop that joins the scheduler and the runner.

On a GPU two steps are in flight, so the host's work hides behind the device's::

    device  | run 1            | run 2            | run 3            |
    host    launch 1, 2 .......| read 1, launch 3 | read 2, launch 4 |
                               `-- step() returns the outputs of 1
"""

import collections
import random
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch

from pagedkv.cache import BlockTableManager
from pagedkv.engine import keywords
from pagedkv.engine.chat.reader import ChatReader
from pagedkv.engine.engine_args import FromEngineArgs
from pagedkv.engine.limits import Limits
from pagedkv.engine.model import LoadedModel, load_model, read_sampling_defaults
from pagedkv.engine.modes import loading_modes
from pagedkv.engine.options import EngineOptions
from pagedkv.engine.outputs import RequestOutput, RequestState
from pagedkv.engine.policy import AttentionPolicy
from pagedkv.engine.pool import allocated_bytes, start_runner
from pagedkv.engine.prompts import PromptReader, PromptType
from pagedkv.engine.request import Request
from pagedkv.engine.runner import LaunchedStep, Runner
from pagedkv.engine.sampling.params import (
    SamplingParams,
    checked_params,
    ending_token_ids,
    only_scores,
)
from pagedkv.engine.text.vocabulary import Vocabulary
from pagedkv.errors import (
    CheckpointError,
    ContextLengthError,
    EngineStoppedError,
    InvalidArgumentError,
)
from pagedkv.scheduler import NO_TOKEN, Scheduler, Step


@dataclass(frozen=True, kw_only=True)
class EngineStats:
    """The engine's state now, and its totals since it started."""

    block_size: int
    num_blocks: int  # each is room for `block_size` tokens of all layers
    num_free_blocks: int  # cached blocks that no request holds count as free
    num_blocks_at_peak: int  # the most that requests have held in any step
    num_running: int
    num_waiting: int
    num_preemptions: int
    num_prompt_tokens: int
    num_cached_tokens: int  # the prompt tokens that were found in the prefix cache
    num_generated_tokens: int


class LLMEngine(FromEngineArgs):
    """Continuous batching, one `step()` at a time. docs/engine.md lists the options.

    One thread at a time may use it. `make_request` and `chat_prompt` are the exceptions: they
    change nothing, so that other threads can tokenise while a step runs.
    """

    @loading_modes()
    def __init__(self, model: Any, **options: Any) -> None:
        settings = EngineOptions.parse(options)
        others_bytes = allocated_bytes()
        loaded = load_model(
            model,
            tokenizer=settings.tokenizer,
            revision=settings.revision,
            device=settings.device,
            dtype=settings.dtype,
            load_format=settings.load_format,
            seed=settings.seed,
            model_impl=settings.model_impl,
            trust_remote_code=settings.trust_remote_code,
            enforce_eager=settings.enforce_eager,
        )
        self._device = loaded.device
        self._vocab_size = loaded.model.vocab_size
        self._eos_token_ids = loaded.eos_token_ids
        self._tokenizer = loaded.tokenizer
        self._vocabulary = None if loaded.tokenizer is None else Vocabulary(loaded.tokenizer)
        self._max_logprobs = settings.max_logprobs
        self._defaults = _sampling_defaults(loaded) if settings.generation_config == "auto" else {}
        self._limits = limits = Limits.choose(settings, loaded.device, loaded.model)
        self._prompts = PromptReader(
            loaded.tokenizer, vocab_size=self._vocab_size, max_model_len=limits.max_model_len
        )
        self._chats = ChatReader(
            loaded.tokenizer,
            self._prompts,
            chat_template=settings.chat_template,
            allow_special_tokens=settings.allow_special_tokens_in_messages,
        )

        runner = Runner(loaded, limits, AttentionPolicy(loaded, limits, settings))
        used_bytes = max(0, allocated_bytes() - others_bytes)
        num_blocks = start_runner(runner, loaded, settings, limits, used_bytes)
        self._runner: Runner | None = runner
        self._tables = BlockTableManager(
            num_blocks,
            block_size=limits.block_size,
            prefix_caching=settings.enable_prefix_caching,
            groups=runner.layout.groups,
        )
        self._scheduler = Scheduler(
            self._tables,
            max_num_seqs=limits.max_num_seqs,
            max_num_batched_tokens=limits.max_num_batched_tokens,
            max_model_len=limits.max_model_len,
        )

        overlaps = settings.async_scheduling
        if overlaps is None:
            overlaps = loaded.device.type == "cuda"
        self._max_in_flight = 2 if overlaps else 1
        self._in_flight: collections.deque[LaunchedStep] = collections.deque()
        self._seeds = random.Random(settings.seed)
        self._requests: dict[str, Request] = {}  # until their last output is returned
        self._changed: dict[Request, None] = {}  # those that may have an output, in order
        self._committing: Step | None = None
        # What `_recover` has still to do. A second Ctrl-C leaves the rest to the next call.
        self._needs_recovery = False
        self._unreturned: dict[Request, RequestOutput] = {}
        self._unwanted: Sequence[Request] = ()
        self._fewest_free_blocks = num_blocks

    @property
    def max_model_len(self) -> int:
        """The most tokens that a prompt and its output may have together."""
        return self._limits.max_model_len

    def get_tokenizer(self) -> Any:
        """The transformers tokenizer, or `None` for a model that has none."""
        return self._tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What a request gets for each value that it does not give."""
        return SamplingParams(**self._defaults)

    def chat_prompt(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """The prompt that asks for the next message of a conversation in OpenAI's format."""
        return self._chats.read(messages, chat_template_kwargs)

    def add_request(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams,
        *,
        priority: int = 0,
        **unsupported: Any,
    ) -> None:
        """Queue a request. Lower priorities run first. A refused request changes nothing."""
        keywords.take_known("keyword", unsupported, (), keywords.ADD_REQUEST)
        self.submit(self.make_request(request_id, prompt, params, priority=priority))

    def make_request(
        self, request_id: str, prompt: PromptType, params: SamplingParams, *, priority: int = 0
    ) -> Request:
        """The first half of `add_request`: tokenise and check. Any thread may call it."""
        _check_request_id(request_id)
        params = checked_params(
            params,
            vocab_size=self._vocab_size,
            max_logprobs=self._max_logprobs,
            defaults=self._defaults,
        )
        checked = self._prompts.read(prompt)
        if len(checked.token_ids) == self.max_model_len:
            if not only_scores(params):
                raise ContextLengthError(
                    f"prompt has {self.max_model_len:,} tokens, which leaves no room for output: "
                    f"max_model_len is {self.max_model_len:,}"
                )
            params.max_tokens = 0
        state = RequestState(
            request_id,
            checked.text,
            checked.token_ids,
            params,
            self._vocabulary,
            starts_message=checked.starts_message,
        )
        endings = ending_token_ids(params, self._eos_token_ids)
        request = Request(request_id, checked, params, priority, endings, state)
        self._scheduler.validate(checked.token_ids, **request.scheduler_options())
        return request

    def submit(self, request: Request) -> None:
        """The second half of `add_request`. Each request can be submitted once."""
        self._live_runner()
        self._recover()
        if not isinstance(request, Request) or request.was_submitted:
            raise InvalidArgumentError("request must be a fresh result of make_request")
        if request.request_id in self._requests:
            raise InvalidArgumentError(
                f"request_id {reprlib.repr(request.request_id)} belongs to an unfinished request"
            )
        request.was_submitted = True
        seed = request.params.seed
        request.seed = self._seeds.getrandbits(63) if seed is None else seed
        try:
            self._requests[request.request_id] = request
            self._scheduler.add(request, request.prompt.token_ids, **request.scheduler_options())
        except BaseException:
            self._needs_recovery, self._unwanted = True, [request]
            self._recover()
            raise

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """Drop requests at once, with no further output. Unknown ids are ignored."""
        is_many = isinstance(request_ids, Iterable) and not isinstance(request_ids, str)
        ids: Any = request_ids if is_many else [request_ids]
        ids = [_check_request_id(request_id) for request_id in ids]
        self._recover()
        requests = [self._requests[each] for each in ids if each in self._requests]
        try:
            for request in requests:
                self._drop(request)
        except BaseException:  # Ctrl-C. Half dropped, a request would neither run nor end.
            self._needs_recovery, self._unwanted = True, requests
            self._recover()
            raise

    def has_unfinished_requests(self) -> bool:
        return self.get_num_unfinished_requests() > 0

    def get_num_unfinished_requests(self) -> int:
        self._recover()
        return len(self._requests)

    def step(self) -> list[RequestOutput]:
        """Finish one forward pass and return the outputs that it gave, which may be none.

        If it raises, Ctrl-C included, the engine stays usable. Requests go on from their last
        token; any whose tokens were being recorded at that moment end with "abort".
        """
        runner = self._live_runner()
        self._recover()
        taken: dict[Request, RequestOutput] = {}
        try:
            while len(self._in_flight) < self._max_in_flight:
                step = self._scheduler.schedule()
                if step is None:
                    break
                self._note_cache_use(step)
                self._in_flight.append(runner.launch(step))
            if self._in_flight:
                self._commit(self._in_flight.popleft())
            self._take_outputs(taken)
            return [*taken.values()]
        except BaseException:
            self._needs_recovery, self._unreturned = True, taken
            self._recover()
            raise

    def reset_prefix_cache(self, reset_running_requests: bool = False, **unsupported: Any) -> bool:
        """Forget every cached prefix, and return `True`: unlike vLLM's, this cannot fail.

        Running requests keep their blocks, or with `reset_running_requests` compute them again.
        """
        keywords.take_known("keyword", unsupported, (), keywords.RESET)
        if reset_running_requests:
            self._needs_recovery = True
        self._recover()
        self._tables.reset_prefix_cache()
        return True

    def stats(self) -> EngineStats:
        self._recover()
        totals, tables = self._scheduler.stats(), self._tables
        num_blocks = tables.num_blocks // tables.num_tables
        return EngineStats(
            block_size=tables.block_size,
            num_blocks=num_blocks,
            num_free_blocks=tables.num_free_blocks // tables.num_tables,
            num_blocks_at_peak=num_blocks - self._fewest_free_blocks // tables.num_tables,
            num_running=totals.num_running,
            num_waiting=totals.num_waiting,
            num_preemptions=totals.num_preemptions,
            num_prompt_tokens=totals.num_prompt_tokens,
            num_cached_tokens=totals.num_cached_tokens,
            num_generated_tokens=totals.num_generated_tokens,
        )

    def shutdown(self) -> None:
        """Drop all requests and give the device's memory back. A second call does nothing."""
        if self._runner is None:
            return
        self._recover()
        self.abort_request(list(self._requests))
        self._in_flight.clear()
        runner, self._runner = self._runner, None
        runner.close()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def _live_runner(self) -> Runner:
        if self._runner is None:
            raise EngineStoppedError("the engine has been shut down")
        return self._runner

    def _drop(self, request: Request) -> None:
        self._scheduler.abort(request)
        self._changed.pop(request, None)
        self._requests.pop(request.request_id, None)

    def _note_cache_use(self, step: Step) -> None:
        self._fewest_free_blocks = min(self._fewest_free_blocks, self._tables.num_free_blocks)
        for admission in step.admissions:
            request = cast(Request, admission.request_id)
            if not request.was_admitted:
                request.was_admitted = True
                request.state.num_cached_tokens = admission.num_cached_tokens

    def _commit(self, launched: LaunchedStep) -> None:
        tokens, logprobs = launched.wait(), launched.logprobs
        self._committing = launched.step
        for scores in launched.prompt_scores:
            scores.deliver()
        for key, sample, token_id, reason, entry in self._scheduler.commit(launched.step, tokens):
            request = cast(Request, key)
            self._changed[request] = None
            if token_id == NO_TOKEN:
                request.state.finish("length")
                continue
            count = request.params.logprobs
            scored = None if logprobs is None or count is None else logprobs.entry(entry, count)
            if request.state.append(sample, token_id, reason, scored) and reason is None:
                self._scheduler.finish(request, sample=sample)  # a stop string
        self._committing = None

    def _take_outputs(self, taken: dict[Request, RequestOutput]) -> None:
        """An output enters `taken` before anything forgets it, so that Ctrl-C loses none."""
        for request in self._changed:
            if (output := request.state.peek_output()) is not None:
                taken[request] = output
                request.state.mark_seen()
                if output.finished:
                    del self._requests[request.request_id]
        self._changed.clear()

    def _recover(self) -> None:
        """Start again from the committed tokens, if an exception has cut a call short.

        Each part can be repeated, and nothing is forgotten before all are done, so this can be
        interrupted too.
        """
        if not self._needs_recovery:
            return
        for request, output in self._unreturned.items():
            request.state.put_back(output)
            self._requests[request.request_id] = request
            self._changed[request] = None
        self._in_flight.clear()
        self._scheduler.recover()  # it drops only requests of the step that was being committed
        damaged = () if self._committing is None else self._committing.request_ids
        for request in cast(Sequence[Request], damaged):
            if self._requests.get(request.request_id) is request:
                self._scheduler.abort(request)
                request.state.finish("abort")
                self._changed[request] = None
        for request in self._unwanted:
            self._drop(request)
        self._committing, self._unreturned, self._unwanted = None, {}, ()
        self._needs_recovery = False


def _sampling_defaults(loaded: LoadedModel) -> dict[str, Any]:
    defaults = read_sampling_defaults(loaded)
    if "max_new_tokens" in defaults:
        defaults["max_tokens"] = defaults.pop("max_new_tokens")
    try:
        SamplingParams(**defaults)
    except InvalidArgumentError as error:
        raise CheckpointError(f"generation_config.json: {error}") from None
    return defaults


def _check_request_id(request_id: object) -> str:
    if not isinstance(request_id, str):
        raise InvalidArgumentError(f"request_id must be a str, not {type(request_id).__name__}")
    return request_id
