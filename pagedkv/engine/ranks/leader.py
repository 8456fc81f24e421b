"""Rank 0: it starts the others, tells them its steps, and gives up on all if one is lost."""

import contextlib
import dataclasses
import math
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pagedkv.engine.checks import is_number
from pagedkv.engine.model.checkpoint import describe
from pagedkv.engine.options import EngineOptions
from pagedkv.engine.ranks import torchrun
from pagedkv.engine.ranks.children import Children
from pagedkv.engine.ranks.follower import follow_under_torchrun
from pagedkv.engine.ranks.link import Link
from pagedkv.engine.ranks.member import Job, Member
from pagedkv.engine.ranks.place import check_supported, names_one_card, unsupported
from pagedkv.engine.runner import Runner
from pagedkv.errors import InvalidArgumentError, RankLostError

DEFAULT_TIMEOUT_SECONDS = 120
TICK_SECONDS = 0.25
REASON_SECONDS = 5  # a broken connection may show here before the news of what broke it
FAREWELL_SECONDS = 10
# They may hold a user's objects, and only rank 0 has a use for them.
_OWN_OPTIONS = ("tokenizer", "chat_template", "admission_policy", "eviction_policy")


class Leader(Member):
    """Under torchrun, making one on another rank turns that process into a follower."""

    def __init__(self, model: Any, options: EngineOptions) -> None:
        size = options.tensor_parallel_size
        follow_under_torchrun(size)
        check_supported(model, options)
        self._timeout = _checked_timeout(options.distributed_timeout_seconds)
        place = torchrun.find_place(size)
        self._others = Children(size) if place is None else torchrun.Peers(place)
        super().__init__(self._others.place, options)
        shared: Any = dict.fromkeys(_OWN_OPTIONS)
        if not names_one_card(options):  # or a rank that sees no GPU would take its CPU
            shared["device"] = self.device.type
        name = model if isinstance(model, str) else Path(model)
        self._job = Job(name, dataclasses.replace(options, **shared))
        self._runner: Runner | None = None
        self._listeners: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._reason: str | None = None  # why the ranks are lost
        self._has_reason, self._has_ended = threading.Event(), threading.Event()
        self._is_closed = threading.Event()
        self._wait: object = None  # stands for the current wait for other ranks, if there is one
        self._pid = os.getpid()
        self.on_lost: Callable[[], object] = lambda: None
        """Called from any thread."""

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Around the engine's start. If that fails, no rank is left."""
        try:
            self._store = self._others.start()
            self._job.post(self._store)
            self.connect()
            yield
            self.await_start()
        except BaseException as error:
            cause = error if isinstance(error, RankLostError) else error.__cause__
            is_anothers = isinstance(cause, RankLostError) or self._is_cut_off(error)
            self._give_up(error, is_anothers=is_anothers)
            self.close()
            if is_anothers:
                raise self._error() from error
            raise
        threading.Thread(target=self._time_waits, name="pagedkv-timer", daemon=True).start()

    def drive(self, runner: Runner) -> None:
        """Its graphs hold the collectives, so it is closed before them."""
        self._runner = runner

    def check(self) -> None:
        if self._reason is None and self._link is None and (reason := self._others.ended()):
            self._lose(reason)
        if self._reason is not None:
            raise self._error()

    def refuse(self, what: str) -> None:
        raise unsupported(what)

    def send(self, command: Any) -> None:
        assert self._link is not None
        self._link.send(command, range(1, self.place.size))

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Around what may wait for other ranks. If they are lost meanwhile, its result is void."""
        self.check()
        try:
            self._wait = object()
            yield
        finally:
            self._wait = None
        self.check()

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """Around work that all ranks do together. Cut short, it would leave them out of step."""
        with self.waiting():
            try:
                yield
            except BaseException as error:
                self._give_up(error, is_anothers=isinstance(error, RankLostError))
                if isinstance(error, Exception):
                    raise self._error() from error
                raise

    def close(self) -> None:
        """A second call does nothing, and neither does one in a forked process."""
        if self._is_closed.is_set() or os.getpid() != self._pid:
            return
        try:
            self._wait = object()
            if self._runner is not None:
                runner, self._runner = self._runner, None
                runner.close()
            if self._reason is None:
                with contextlib.suppress(RankLostError):
                    self.send(None)
                self._join_listeners()
        finally:
            self._is_closed.set()
            if any(thread.is_alive() for thread in self._listeners):
                self._lose("the engine has been shut down")
            if self._reason is not None:
                self._has_ended.wait(FAREWELL_SECONDS)
            self._join_listeners()
            self._others.close()
            if self._collectives is not None:
                self._collectives.close()
            self._link = self._collectives = None  # which closes their listening sockets

    def _watch(self, link: Link) -> None:
        for rank in range(1, self.place.size):
            name = f"pagedkv-rank-{rank}"
            thread = threading.Thread(target=self._hear, args=(link, rank), name=name, daemon=True)
            thread.start()
            self._listeners.append(thread)

    def _hear(self, link: Link, rank: int) -> None:
        """A follower speaks once: `None` when it was told to stop, or else its error."""
        try:
            if (fault := link.receive(rank)) is not None:
                self._lose(f"rank {rank} has failed: {fault}")
        except RankLostError as error:
            self._lose(str(error))

    def _time_waits(self) -> None:
        """It counts ticks, so that the time for which this process was suspended does not count."""
        seen, ticks = None, 0
        while not self._is_closed.wait(TICK_SECONDS):
            wait = self._wait
            seen, ticks = wait, ticks + 1 if wait is not None and wait is seen else 0
            if ticks * TICK_SECONDS >= self._timeout:
                self._lose(
                    f"a rank has stalled: a step took over {self._timeout:g} s, which is "
                    "distributed_timeout_seconds"
                )

    def _is_cut_off(self, error: BaseException) -> bool:
        """Whether torch has raised only because the group was aborted."""
        return self._reason is not None and isinstance(error, RuntimeError)

    def _give_up(self, error: BaseException, *, is_anothers: bool) -> None:
        if is_anothers:
            self._has_reason.wait(REASON_SECONDS)
        text = describe(error) if isinstance(error, Exception) else type(error).__name__
        self._lose(str(error) if is_anothers else f"rank 0 has failed: {text}")
        self._has_ended.wait(FAREWELL_SECONDS)

    def _lose(self, reason: str) -> None:
        """The reason comes first, since an aborted collective ends as if it had succeeded."""
        with self._lock:
            if self._reason is not None:
                return
            self._reason = reason
        self._has_reason.set()
        try:
            link, collectives = self._link, self._collectives
            if collectives is not None:
                collectives.abort()
            if link is not None:
                link.sever()
            self._others.kill()
        finally:
            self._has_ended.set()
            self.on_lost()

    def _join_listeners(self) -> None:
        for thread in self._listeners:
            if thread is not threading.current_thread():  # the garbage collector may run there
                thread.join(FAREWELL_SECONDS)

    def _error(self) -> RankLostError:
        return RankLostError(f"{self._reason}. The engine takes no more work")


def _checked_timeout(seconds: Any) -> float:
    if seconds is None:
        return DEFAULT_TIMEOUT_SECONDS
    if not (is_number(seconds) and 0 < seconds < math.inf):
        raise InvalidArgumentError(
            f"distributed_timeout_seconds must be a positive number, not {seconds!r}"
        )
    return float(seconds)
