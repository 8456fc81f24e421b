"""Rank 0's runner as the loop sees it: each call is first sent to the other ranks."""

import contextlib
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch

from pagedkv.engine.ranks import steps
from pagedkv.engine.ranks.leader import Leader
from pagedkv.engine.runner import LaunchedStep, PendingStep, Runner
from pagedkv.engine.sampling.rows import Masks
from pagedkv.scheduler import Step

Result = TypeVar("Result")


class LeadingRunner:
    """It has only those of a `Runner`'s methods that are known to keep the ranks in step."""

    def __init__(self, runner: Runner, leader: Leader) -> None:
        self._runner, self._leader = runner, leader
        self.layout, self.stream = runner.layout, runner.stream
        leader.drive(runner)
        self.close = weakref.finalize(self, leader.close)  # also runs when the interpreter exits

    def launch(self, step: Step) -> LaunchedStep:
        return self._timed(self._all("launch", steps.pack(step), self._runner.launch, step))

    def forward(self, step: Step) -> PendingStep:
        return self._all("forward", steps.pack(step), self._runner.forward, step)

    def sample(self, pending: PendingStep, masks: Masks | None = None) -> LaunchedStep:
        return self._timed(self._all("sample", None, self._runner.sample, pending, masks))

    def _all(self, name: str, sent: Any, call: Callable[..., Result], *arguments: Any) -> Result:
        with _holding_ctrl_c(), self._leader.in_step():
            self._leader.send((name, sent))
            return call(*arguments)

    def _timed(self, launched: LaunchedStep) -> LaunchedStep:
        if launched.done is None:
            return launched
        done: Any = _TimedEvent(launched.done, self._leader)
        return launched._replace(done=done)


class _TimedEvent(NamedTuple):
    event: torch.cuda.Event
    leader: Leader

    def synchronize(self) -> None:
        with self.leader.waiting():
            self.event.synchronize()


@contextlib.contextmanager
def _holding_ctrl_c() -> Iterator[None]:
    """It takes effect at the end of the block, so that the engine stays usable."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or not callable(handler := signal.getsignal(signal.SIGINT)):
        yield
        return
    frames: list[FrameType | None] = []
    try:
        signal.signal(signal.SIGINT, lambda _number, frame: frames.append(frame))
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if frames:
        handler(signal.SIGINT, frames[0])
