"""The engine's public face. `intake` checks its requests, and `loop` runs them."""

import os
import uuid
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch

from pagedkv.cache import BlockTableManager
from pagedkv.cache.events import KVEvent
from pagedkv.cache.pins import Pin
from pagedkv.engine import keywords, progress
from pagedkv.engine.assembly import Assembly
from pagedkv.engine.engine_args import FromEngineArgs
from pagedkv.engine.intake import Intake, checked_request_id
from pagedkv.engine.kv import CacheKeeper, Job
from pagedkv.engine.loop import Loop
from pagedkv.engine.masking import Masker
from pagedkv.engine.modes import loading_modes
from pagedkv.engine.options import EngineOptions
from pagedkv.engine.outputs import RequestOutput
from pagedkv.engine.prompts import PromptType
from pagedkv.engine.request import Request
from pagedkv.engine.runner import Runner
from pagedkv.engine.sampling.params import SamplingParams
from pagedkv.engine.stats import EngineStats
from pagedkv.engine.training import Trainee
from pagedkv.errors import EngineAsleepError, EngineStoppedError
from pagedkv.scheduler import Scheduler

if TYPE_CHECKING:
    from pagedkv.engine.kv.files import SavedKV
    from pagedkv.engine.ranks.leader import Leader

NamedTensors = Iterable[tuple[str, torch.Tensor]] | Mapping[str, torch.Tensor]
Result = TypeVar("Result")


class LLMEngine(FromEngineArgs):
    """Continuous batching, one `step()` at a time. docs/engine.md lists the options.

    One thread at a time may use it. `make_request`, `chat_prompt` and `count_cached_tokens` are the
    exceptions: they change nothing, so that other threads can call them while a step runs.
    """

    _ranks: "Leader | None" = None

    @loading_modes()
    def __init__(self, model: Any, **options: Any) -> None:
        settings = EngineOptions.parse(options)
        with progress.bars(settings.use_tqdm_on_load):
            if settings.tensor_parallel_size == 1:
                self._start(model, settings)
            else:
                self._start_ranks(model, settings)

    def _start(self, model: Any, settings: EngineOptions) -> None:
        assembly = Assembly(model, settings, self._ranks)
        loaded, limits = assembly.loaded, assembly.limits
        self._device, self._tokenizer, self._limits = loaded.device, loaded.tokenizer, limits
        self._masker = Masker(loaded)
        self._intake = Intake(loaded, settings, limits, self._masker)

        runner, num_blocks = assembly.start()
        self._runner: Runner | None = runner
        self._tables = BlockTableManager(
            num_blocks,
            block_size=limits.block_size,
            prefix_caching=settings.enable_prefix_caching,
            groups=runner.layout.groups,
        )
        is_own = isinstance(model, str | os.PathLike)
        self._trainee: Trainee | None = Trainee(
            loaded,
            limits,
            settings,
            runner,
            num_blocks,
            is_own=is_own,
            new_runner=assembly.new_runner,
        )
        self._keeper = CacheKeeper(loaded, settings, runner, self._tables, is_own=is_own)
        tidy = weakref.WeakMethod(self._tidy)  # so that a pin does not keep the engine's memory
        self._keeper.pins.on_release = lambda: (method := tidy()) and method()
        self._scheduler = Scheduler(
            self._tables,
            max_num_seqs=limits.max_num_seqs,
            max_num_batched_tokens=limits.max_num_batched_tokens,
            max_model_len=limits.max_model_len,
            max_tokens_beside_streams=limits.max_tokens_beside_streams,
            **self._keeper.scheduler_options,
        )

        overlaps = settings.async_scheduling
        if overlaps is None:
            overlaps = loaded.device.type == "cuda"
        self._loop = Loop(
            self._scheduler,
            self._keeper,
            self._masker,
            overlaps=overlaps,
            seed=settings.seed,
            pacer=assembly.pacer,
        )

    def _start_ranks(self, model: Any, settings: EngineOptions) -> None:
        from pagedkv.engine.ranks.leader import Leader
        from pagedkv.engine.ranks.leading_runner import LeadingRunner

        self._ranks = ranks = Leader(model, settings)
        with ranks.starting():
            self._start(model, settings)
            self._runner = cast(Runner, LeadingRunner(self._live_runner(), ranks))

    @property
    def max_model_len(self) -> int:
        """The most tokens that a prompt and its output may have together."""
        return self._limits.max_model_len

    def get_tokenizer(self) -> Any:
        """The transformers tokenizer, or `None` for a model that has none."""
        return self._tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What a request gets for each value that it does not give."""
        return SamplingParams(**self._intake.defaults)

    def chat_prompt(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """The prompt that asks for the next message of a conversation in OpenAI's format."""
        return self._intake.chats.read(messages, chat_template_kwargs)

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
        self._check_awake()
        request = self._intake.make_request(request_id, prompt, params, priority)
        self._scheduler.validate(request.prompt.token_ids, **request.scheduler_options())
        return request

    def submit(self, request: Request) -> None:
        """The second half of `add_request`. Each request can be submitted once."""
        self._live_trainee()
        self._loop.submit(request)

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """Drop requests at once, with no further output. Unknown ids are ignored."""
        is_many = isinstance(request_ids, Iterable) and not isinstance(request_ids, str)
        ids: Any = request_ids if is_many else [request_ids]
        self._loop.abort([checked_request_id(request_id) for request_id in ids])

    def has_unfinished_requests(self) -> bool:
        return self.get_num_unfinished_requests() > 0

    def get_num_unfinished_requests(self) -> int:
        return len(self._loop.unfinished())

    def step(self) -> list[RequestOutput]:
        """Finish one forward pass and return the outputs that it gave, which may be none.

        If it raises, Ctrl-C included, the engine stays usable. Requests go on from their last
        token; any whose tokens were being recorded at that moment end with "abort".
        """
        return self._loop.step(self._live_runner())

    def reset_prefix_cache(self, reset_running_requests: bool = False, **unsupported: Any) -> bool:
        """Forget every cached prefix, and return `True`: unlike vLLM's, this cannot fail.

        Running requests keep their blocks, or with `reset_running_requests` compute them again.
        """
        keywords.take_known("keyword", unsupported, (), keywords.RESET)
        with self._loop.recovering():
            self._keeper.flush()
            self._keeper.suspect_weights()
            if reset_running_requests:
                self._loop.start_over()
            else:
                self._tables.reset_prefix_cache()
        return True

    def count_cached_tokens(self, prompt: PromptType) -> int:
        """The hit that `prompt` would get now, over all tiers. Any thread may call it."""
        return self._keeper.count(self._intake.prompts.read(prompt))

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
        self._refuse_with_ranks("load_weights")
        trainee = self._live_trainee()
        update = trainee.check_update(named_tensors)
        with self._loop.recovering():
            self._keeper.forget_weights()
            self._loop.start_over()
        trainee.apply(update)
        self._keeper.name_store()

    def sleep(self, level: int = 1) -> None:
        """Give back the pool's memory, and at level 2 the weights' too, until `wake_up`."""
        self._refuse_with_ranks("sleep")
        trainee = self._live_trainee()
        trainee.check_sleep(level)
        if (runner := self._runner) is not None:
            with self._loop.recovering(), self._keeper.keeping_host():
                self._keeper.suspect_weights()
                self._loop.start_over()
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
            num_blocks_at_peak=num_blocks - self._loop.fewest_free_blocks // tables.num_tables,
            num_running=totals.num_running,
            num_waiting=totals.num_waiting,
            num_preemptions=totals.num_preemptions,
            num_prompt_tokens=totals.num_prompt_tokens,
            num_cached_tokens=totals.num_cached_tokens,
            num_generated_tokens=totals.num_generated_tokens - self._loop.num_surplus_tokens,
            num_draft_tokens=totals.num_guessed_tokens,
            num_accepted_tokens=totals.num_accepted_tokens - self._loop.num_surplus_tokens,
            **self._keeper.stats(),
        )

    def shutdown(self) -> None:
        """Drop all requests and give the device's memory back. A second call does nothing."""
        if self._trainee is None:
            return
        self._loop.abort(list(self._loop.unfinished()))
        self._loop.forget_steps()
        runner, self._runner, self._trainee = self._runner, None, None
        self._keeper.close()
        self._masker.close()
        if runner is not None:
            runner.close()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def _live_trainee(self) -> Trainee:
        if self._trainee is None:
            raise EngineStoppedError("the engine has been shut down")
        return self._trainee

    def _report_faults(self, run: Callable[[Callable[[], None]], object]) -> None:
        """If it fails between steps, any thread may give `run` a function that raises the error."""
        if (ranks := self._ranks) is not None:
            ranks.on_lost = lambda: run(ranks.check)
            run(ranks.check)

    def _refuse_with_ranks(self, call: str) -> None:
        if self._ranks is not None:
            self._ranks.refuse(call)

    def _check_awake(self) -> None:
        if self.is_sleeping():
            raise EngineAsleepError("the engine is asleep: call wake_up first")

    def _live_runner(self) -> Runner:
        self._live_trainee()
        self._check_awake()
        return cast(Runner, self._runner)

    def _tidy(self) -> None:
        self._loop.recover()
        if self._keeper.seconds_until_due() == 0:
            with self._loop.recovering():
                self._keeper.tidy()

    def _pin_job(self, prompt: PromptType, ttl: float | None) -> Job[Pin]:
        return self._keeper.pin_job(self._intake.prompts.read(prompt), ttl)

    def _export_job(self, prompt: PromptType) -> "Job[SavedKV]":
        self._refuse_with_ranks("export_kv")
        return self._keeper.export_job(self._intake.prompts.read(prompt), self._live_runner)

    def _try_job(self, job: Job[Any]) -> bool:
        """Do `job` now if its prefix is cached, or refuse it, and say whether it has ended."""
        self._live_runner()
        with self._loop.recovering():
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
                with self._loop.recovering():
                    while not request.state.finished:
                        self._loop.advance(self._live_runner())
                self.abort_request(request.request_id)
            except BaseException:  # not `finally`, in which Ctrl-C could land
                self.abort_request(request.request_id)
                raise
        return job.result()

    def _import(self, saved: "SavedKV") -> int:
        self._refuse_with_ranks("import_kv")
        runner = self._live_runner()
        self._tidy()
        arrival = self._keeper.check_import(saved, runner)
        with self._loop.recovering():
            arrival.write(self._keeper.protect)
        return arrival.num_tokens
