"""The loop that joins the scheduler and the runner.

On a GPU two steps are in flight, so the host's work hides behind the device's::

    device  | run 1            | run 2            | run 3            |
    host    launch 1, 2 .......| read 1, launch 3 | read 2, launch 4 |
                               `-- step() returns the outputs of 1

A step with masks needs the tokens before it, but only once it has its logits::

    device  | forward 1 | sample 1 | forward 2                     | sample 2 | forward 3
    host      launch forward 2 ....| read 1, fill masks, launch sample 2, launch forward 3
"""

import collections
import contextlib
import logging
import random
import reprlib
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Protocol, cast

from pagedkv.engine.kv import CacheKeeper
from pagedkv.engine.masking import Masker
from pagedkv.engine.outputs import RequestOutput
from pagedkv.engine.request import Request
from pagedkv.engine.runner import LaunchedStep, PendingStep, Runner
from pagedkv.errors import InvalidArgumentError, PagedKVError
from pagedkv.scheduler import NO_TOKEN, Scheduler, Step

logger = logging.getLogger(__name__)


class Pacer(Protocol):
    """Decides how far steps look ahead."""

    def choose(self, num_running: int) -> int:
        """The next step's `num_lookahead`."""
        ...

    def observe(self, step: Step, counts: Sequence[int] | None, seconds: float) -> None:
        """Hear how a step went that the runner has timed."""
        ...


class Loop:
    """The unfinished requests and the steps in flight. Ctrl-C at any line leaves it usable."""

    def __init__(
        self,
        scheduler: Scheduler,
        keeper: CacheKeeper,
        masker: Masker,
        *,
        overlaps: bool,
        seed: int,
        pacer: Pacer | None = None,
    ) -> None:
        self._pacer = pacer
        self._scheduler = scheduler
        self._keeper = keeper
        self._masker = masker
        self._max_in_flight = 2 if overlaps else 1
        self._in_flight: collections.deque[LaunchedStep] = collections.deque()
        self._seeds = random.Random(seed)
        self._requests: dict[str, Request] = {}  # until their last output is returned
        self._changed: dict[Request, None] = {}  # those that may have an output, in order
        self._constrained: set[Request] = set()
        self._committing: Step | None = None
        # What `recover` has still to do. A second Ctrl-C leaves the rest to the next call.
        self._needs_recovery = False
        self._unreturned: dict[Request, RequestOutput] = {}
        self._unwanted: Sequence[Request] = ()
        self.fewest_free_blocks = scheduler.tables.num_blocks
        self.num_surplus_tokens = 0  # committed in the same run as a stop string, and after it

    def unfinished(self) -> Collection[str]:
        self.recover()
        return self._requests.keys()

    def submit(self, request: Request) -> None:
        self.recover()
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
            if request.constraints:
                self._constrained.add(request)
            self._scheduler.add(request, request.prompt.token_ids, **request.scheduler_options())
        except BaseException:
            self._needs_recovery, self._unwanted = True, [request]
            self.recover()
            raise

    def abort(self, ids: Sequence[str]) -> None:
        self.recover()
        requests = [self._requests[each] for each in ids if each in self._requests]
        try:
            for request in requests:
                self._drop(request)
        except BaseException:  # Ctrl-C. Half dropped, a request would neither run nor end.
            self._needs_recovery, self._unwanted = True, requests
            self.recover()
            raise

    def step(self, runner: Runner) -> list[RequestOutput]:
        self.recover()
        taken: dict[Request, RequestOutput] = {}
        try:
            self.advance(runner)
            self._take_outputs(taken)
            return [*taken.values()]
        except BaseException:
            self._needs_recovery, self._unreturned = True, taken
            self.recover()
            raise

    def advance(self, runner: Runner) -> None:
        """Launch what can be launched, and commit the oldest step."""
        while len(self._in_flight) < self._max_in_flight:
            if self._pacer is not None:  # a mask is made on the host, from the token before it
                self._scheduler.num_lookahead = (
                    0 if self._constrained else self._pacer.choose(self._scheduler.num_running)
                )
            step = self._keeper.schedule(self._scheduler)
            if step is None:
                break
            self._note_cache_use(step)
            if not self._needs_masks(step):
                self._in_flight.append(runner.launch(step))
            elif self._in_flight:
                pending = runner.forward(step)
                self._commit(self._in_flight.popleft())
                self._sample_with_masks(runner, pending)
                self._keeper.tidy()
                return
            else:
                self._sample_with_masks(runner, runner.forward(step))
        if self._in_flight:
            self._commit(self._in_flight.popleft())
            self._keeper.tidy()
        else:
            self._keeper.wait()

    def forget_steps(self) -> None:
        """Let go of the steps in flight, once no request is left."""
        self._in_flight.clear()

    @contextlib.contextmanager
    def recovering(self) -> Iterator[None]:
        """Around work that leaves the books in doubt if it is cut short."""
        self.recover()
        try:
            yield
        except BaseException:
            self.start_over()
            raise

    def start_over(self) -> None:
        self._needs_recovery = True
        self.recover()

    def recover(self) -> None:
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

    def _drop(self, request: Request) -> None:
        self._scheduler.abort(request)
        self._changed.pop(request, None)
        self._constrained.discard(request)
        self._requests.pop(request.request_id, None)

    def _note_cache_use(self, step: Step) -> None:
        num_free = self._scheduler.tables.num_free_blocks
        self.fewest_free_blocks = min(self.fewest_free_blocks, num_free)
        for admission in step.admissions:
            request = cast(Request, admission.request_id)
            if not request.was_admitted:
                request.was_admitted = True
                request.state.num_cached_tokens = admission.num_cached_tokens
                request.state.num_cached_below = self._keeper.credit(admission, request.params.n)

    def _needs_masks(self, step: Step) -> bool:
        constrained = self._constrained
        return bool(constrained) and not constrained.isdisjoint(
            step.request_ids[: step.num_samples]
        )

    def _sample_with_masks(self, runner: Runner, pending: PendingStep) -> None:
        masks, errors = self._masker.fill(pending.step)
        self._in_flight.append(runner.sample(pending, masks))
        for request, error in errors.items():
            self._committing = pending.step  # half failed, a request would neither run nor end
            self._fail(request, error)
            self._committing = None

    def _fail(self, request: Request, error: PagedKVError) -> None:
        logger.warning("request %s has failed: %s", reprlib.repr(request.request_id), error)
        self._scheduler.abort(request)
        request.state.error = error
        request.state.finish("error")
        self._changed[request] = None

    def _commit(self, launched: LaunchedStep) -> None:
        tokens, logprobs = launched.wait(), launched.logprobs
        counts = None if launched.counts is None else launched.counts.tolist()
        if launched.seconds is not None and self._pacer is not None:
            self._pacer.observe(launched.step, counts, launched.seconds())
        self._committing = launched.step
        for scores in launched.prompt_scores:
            scores.deliver()
        updates = self._scheduler.commit(launched.step, tokens, counts=counts)
        for key, sample, token_id, reason, entry in updates:
            request = cast(Request, key)
            if counts and not request.state.is_running(sample):
                self.num_surplus_tokens += 1
                continue
            self._changed[request] = None
            if token_id == NO_TOKEN:
                if request.on_computed is not None:
                    request.on_computed()
                request.state.finish("length")
                continue
            count = request.params.logprobs
            scored = None if logprobs is None or count is None else logprobs.entry(entry, count)
            if request.state.append(sample, token_id, reason, scored):
                if reason is None:
                    self._scheduler.finish(request, sample=sample)  # a stop string
            elif request.constraints and (error := self._masker.accept(request, sample, token_id)):
                self._fail(request, error)
        self._committing = None

    def _take_outputs(self, taken: dict[Request, RequestOutput]) -> None:
        """An output enters `taken` before anything forgets it, so that Ctrl-C loses none."""
        now = time.monotonic()
        later: dict[Request, None] = {}
        for request in self._changed:
            if request.pause and request.pause.until > now and not request.state.finished:
                later[request] = None
            elif (output := request.state.peek_output()) is not None:
                taken[request] = output
                request.state.mark_seen()
                if output.finished:
                    self._constrained.discard(request)
                    del self._requests[request.request_id]
        self._changed = later
