"""A rank other than 0: a part of the model and a runner, which rank 0 drives."""

import contextlib
import os
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from pagedkv.engine.assembly import Assembly
from pagedkv.engine.model.checkpoint import describe
from pagedkv.engine.modes import loading_modes
from pagedkv.engine.ranks import steps, torchrun
from pagedkv.engine.ranks.link import Link
from pagedkv.engine.ranks.member import Job, Member
from pagedkv.engine.ranks.place import Place
from pagedkv.engine.runner import Runner
from pagedkv.errors import PagedKVError, RankLostError

GRACE_SECONDS = 1  # for rank 0 to tell its callers, since torchrun ends it once any rank has ended
LINGER_SECONDS = 10


def follow_under_torchrun(size: int) -> None:
    """Returns only on rank 0, or without torchrun. Any other rank ends with rank 0's program."""
    place = torchrun.find_place(size)
    if place is None:
        return
    if place.rank == 0:
        torchrun.release_others_at_exit()  # they wait from now on, even if no engine ever starts
        return
    for store, job in torchrun.jobs():
        follow(store, place, job)
    sys.exit(0)


def follow(
    store: dist.Store, place: Place, job: Job, tidy: Callable[[], None] = lambda: None
) -> None:
    """Until rank 0 shuts its engine down. Any failure ends the process, after a call of `tidy`."""
    follower = None
    try:
        follower = Follower(store, place, job, tidy)
        follower.run()
    except RankLostError:  # another's fault. To end at once might draw rank 0's blame.
        time.sleep(LINGER_SECONDS)
        _leave(tidy)
    except BaseException as error:
        if follower is None or not follower.report(error) or not isinstance(error, PagedKVError):
            traceback.print_exc()
        _leave(tidy)


class Follower(Member):
    def __init__(self, store: dist.Store, place: Place, job: Job, tidy: Callable[[], None]) -> None:
        super().__init__(place, job.options)
        self._store, self._job, self._tidy = store, job, tidy
        self._commands: queue.SimpleQueue[tuple[str, Any] | None] = queue.SimpleQueue()

    def run(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        self.connect()
        assert self._link is not None
        assert self._collectives is not None
        runner = self._start()
        self.await_start()
        self._obey(runner)
        runner.close()
        self._link.send(None, [0])
        self._collectives.close()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def report(self, error: BaseException) -> bool:
        """Tell rank 0, if it can be reached."""
        if self._link is not None and isinstance(error, Exception):
            with contextlib.suppress(RankLostError):
                self._link.send(describe(error), [0])
                return True
        return False

    @loading_modes()
    def _start(self) -> Runner:
        runner, _ = Assembly(*self._job, self).start()
        return runner

    def _obey(self, runner: Runner) -> None:
        pending: Any = None
        while (command := self._commands.get()) is not None:
            match command:
                case "launch", step:
                    runner.launch(steps.unpack(step))
                case "forward", step:
                    pending = runner.forward(steps.unpack(step))
                case "sample", None:
                    runner.sample(pending)
                case _:
                    raise ValueError(f"rank 0 has sent the unknown command {command[0]!r}")

    def _watch(self, link: Link) -> None:
        threading.Thread(target=self._listen, args=(link,), daemon=True).start()

    def _listen(self, link: Link) -> None:
        """In a thread, since the other may be waiting for a GPU that waits for a lost rank."""
        try:
            while (command := link.receive(0)) is not None:
                self._commands.put(command)
        except RankLostError:
            _leave(self._tidy)
        except BaseException:
            traceback.print_exc()
            _leave(self._tidy)
        self._commands.put(None)


def _leave(tidy: Callable[[], None]) -> NoReturn:
    """Without the interpreter's clean-up, which could wait for the GPU."""
    try:
        sys.stderr.flush()
        time.sleep(GRACE_SECONDS)
        tidy()
    finally:
        os._exit(1)
