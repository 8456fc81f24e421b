"""The loop that joins the scheduler and the runner.

On a GPU two steps are in flight, so the host's work hides behind the device's::

    device  | run 1            | run 2            | run 3            |
    host    launch 1, 2 .......| read 1, launch 3 | read 2, launch 4 |
                               `-- step() returns the outputs of 1
"""

import collections
import contextlib
import os
import random
import reprlib
import uuid
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch

from pagedkv.cache import BlockTableManager
from pagedkv.cache.events import KVEvent
from pagedkv.cache.pins import Pin
from pagedkv.engine import keywords
from pagedkv.engine.chat.reader import ChatReader
from pagedkv.engine.engine_args import FromEngineArgs
from pagedkv.engine.kv import CacheKeeper, Job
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
from pagedkv.engine.training import Trainee
from pagedkv.errors import (
    CheckpointError,
    ContextLengthError,
    EngineAsleepError,
    EngineStoppedError,
    InvalidArgumentError,
)
from pagedkv.scheduler import NO_TOKEN, Scheduler, Step

if TYPE_CHECKING:
    from pagedkv.engine.kv.files import SavedKV

NamedTensors = Iterable[tuple[str, torch.Tensor]] | Mapping[str, torch.Tensor]
Result = TypeVar("Result")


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
    num_pinned_blocks: int = 0
    num_host_blocks: int = 0
    num_used_host_blocks: int = 0
    num_host_cached_tokens: int = 0  # those of the cached tokens that came from host memory
    num_store_cached_tokens: int = 0  # and those that came from the kv_store
    num_store_errors: int = 0


class LLMEngine(FromEngineArgs):
    """Continuous batching, one `step()` at a time. docs/engine.md lists the options.

    One thread at a time may use it. `make_request`, `chat_prompt` and `count_cached_tokens` are the
    exceptions: they change nothing, so that other threads can call them while a step runs.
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
            quantization=settings.quantization,
            calculate_kv_scales=settings.calculate_kv_scales and settings.kv_cache_dtype != "auto",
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
        is_own = isinstance(model, str | os.PathLike)
        self._trainee: Trainee | None = Trainee(
            loaded, limits, settings, runner, num_blocks, is_own=is_own
        )
        self._keeper = CacheKeeper(loaded, settings, runner, self._tables, is_own=is_own)
        tidy = weakref.WeakMethod(self._tidy)  # so that a pin does not keep the engine's memory
        self._keeper.pins.on_release = lambda: (method := tidy()) and method()
        self._scheduler = Scheduler(
            self._tables,
            max_num_seqs=limits.max_num_seqs,
            max_num_batched_tokens=limits.max_num_batched_tokens,
            max_model_len=limits.max_model_len,
            **self._keeper.scheduler_options,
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
        self._check_awake()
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
        self._live_trainee()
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
            self._advance(runner)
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
        with self._recovering():
            self._keeper.flush()
            self._keeper.suspect_weights()
            if reset_running_requests:
                self._start_over()
            else:
                self._tables.reset_prefix_cache()
        return True

    def count_cached_tokens(self, prompt: PromptType) -> int:
        """The hit that `prompt` would get now, over all tiers. Any thread may call it."""
        return self._keeper.count(self._prompts.read(prompt))

    def take_kv_events(self) -> list[KVEvent]:
        """The blocks that each tier has gained and lost since the last call."""
        self._tidy()
        return self._keeper.events.take()

    def pin(self, prompt: PromptType, ttl: float | None = None) -> Pin:
        """Compute what is missing of the prompt's whole blocks, and keep them from eviction."""
        return self._run_job(self._pin_job(prompt, ttl))

    def export_kv(self, prompt: PromptType, path: str | os.PathLike[str]) -> int:
        """Write the K and V of the prompt's whole blocks to a file, and count their tokens."""
        from pagedkv.engine.kv import files

        target = files.checked_target(path)
        return files.write(self._run_job(self._export_job(prompt)), target)

    def import_kv(self, path: str | os.PathLike[str]) -> int:
        """Put a file of `export_kv` into the prefix cache, and count its tokens."""
        from pagedkv.engine.kv import files

        return self._import(files.read(path))

    def load_weights(self, named_tensors: NamedTensors) -> None:
        """Overwrite weights in place, and forget all K and V. A refusal changes nothing."""
        trainee = self._live_trainee()
        update = trainee.check_update(named_tensors)
        with self._recovering():
            self._keeper.forget_weights()
            self._start_over()
        trainee.apply(update)
        self._keeper.name_store()

    def sleep(self, level: int = 1) -> None:
        """Give back the pool's memory, and at level 2 the weights' too, until `wake_up`."""
        trainee = self._live_trainee()
        trainee.check_sleep(level)
        if (runner := self._runner) is not None:
            with self._recovering(), self._keeper.keeping_host():
                self._keeper.suspect_weights()
                self._start_over()
            self._runner = None
            runner.close()
        self._keeper.detach()
        trainee.sleep(level)

    def wake_up(self) -> None:
        """Take the memory again. Unfinished requests go on. Does nothing if it is awake."""
        trainee = self._live_trainee()
        if self._runner is None:
            self._keeper.detach()  # Ctrl-C may have cut `sleep` short
            runner = trainee.wake_up()
            self._keeper.attach(runner)
            self._runner = runner

    def is_sleeping(self) -> bool:
        return self._runner is None and self._trainee is not None

    def stats(self) -> EngineStats:
        self._tidy()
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
            **self._keeper.stats(),
        )

    def shutdown(self) -> None:
        """Drop all requests and give the device's memory back. A second call does nothing."""
        if self._trainee is None:
            return
        self._recover()
        self.abort_request(list(self._requests))
        self._in_flight.clear()
        runner, self._runner, self._trainee = self._runner, None, None
        self._keeper.close()
        if runner is not None:
            runner.close()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def _live_trainee(self) -> Trainee:
        if self._trainee is None:
            raise EngineStoppedError("the engine has been shut down")
        return self._trainee

    def _check_awake(self) -> None:
        if self.is_sleeping():
            raise EngineAsleepError("the engine is asleep: call wake_up first")

    def _live_runner(self) -> Runner:
        self._live_trainee()
        self._check_awake()
        return cast(Runner, self._runner)

    def _advance(self, runner: Runner) -> None:
        """Launch what can be launched, and commit the oldest step."""
        while len(self._in_flight) < self._max_in_flight:
            step = self._keeper.schedule(self._scheduler)
            if step is None:
                break
            self._note_cache_use(step)
            self._in_flight.append(runner.launch(step))
        if self._in_flight:
            self._commit(self._in_flight.popleft())
            self._keeper.tidy()
        else:
            self._keeper.wait()

    def _tidy(self) -> None:
        self._recover()
        if self._keeper.seconds_until_due() == 0:
            with self._recovering():
                self._keeper.tidy()

    def _pin_job(self, prompt: PromptType, ttl: float | None) -> Job[Pin]:
        return self._keeper.pin_job(self._prompts.read(prompt), ttl)

    def _export_job(self, prompt: PromptType) -> "Job[SavedKV]":
        return self._keeper.export_job(self._prompts.read(prompt), self._live_runner)

    def _try_job(self, job: Job[Any]) -> bool:
        """Do `job` now if its prefix is cached, or refuse it, and say whether it has ended."""
        self._live_runner()
        with self._recovering():
            return job.try_now()

    def _request_for(self, job: Job[Any], request_id: str) -> Request:
        request = self.make_request(request_id, job.prompt, SamplingParams(max_tokens=0))
        request.on_computed = job.finish
        return request

    def _run_job(self, job: Job[Result]) -> Result:
        """Other requests run meanwhile, and the next `step` returns their outputs."""
        if not self._try_job(job):
            request = self._request_for(job, uuid.uuid4().hex)
            try:
                self.submit(request)
                with self._recovering():
                    while not request.state.finished:
                        self._advance(self._live_runner())
            finally:
                self.abort_request(request.request_id)
        return job.result()

    def _import(self, saved: "SavedKV") -> int:
        runner = self._live_runner()
        self._tidy()
        arrival = self._keeper.check_import(saved, runner)
        with self._recovering():
            arrival.write(self._keeper.protect)
        return arrival.num_tokens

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
                request.state.num_cached_below = self._keeper.credit(admission)

    def _commit(self, launched: LaunchedStep) -> None:
        tokens, logprobs = launched.wait(), launched.logprobs
        self._committing = launched.step
        for scores in launched.prompt_scores:
            scores.deliver()
        for key, sample, token_id, reason, entry in self._scheduler.commit(launched.step, tokens):
            request = cast(Request, key)
            self._changed[request] = None
            if token_id == NO_TOKEN:
                if request.on_computed is not None:
                    request.on_computed()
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

    @contextlib.contextmanager
    def _recovering(self) -> Iterator[None]:
        """Around work that leaves the books in doubt if it is cut short."""
        self._recover()
        try:
            yield
        except BaseException:
            self._start_over()
            raise

    def _start_over(self) -> None:
        self._needs_recovery = True
        self._recover()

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
