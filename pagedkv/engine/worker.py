"""The thread that owns an `LLMEngine`, and steps it while there is work."""

import contextlib
import logging
import queue
import reprlib
import threading
import traceback
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

from pagedkv.engine.llm_engine import LLMEngine
from pagedkv.engine.outputs import RequestOutput
from pagedkv.engine.request import Request
from pagedkv.engine.stream import Sink, copy_of, wake
from pagedkv.errors import EngineStoppedError, InvalidArgumentError, QueueFullError

logger = logging.getLogger(__name__)

IDLE_POLL_SECONDS = 0.002  # while blocks move between tiers
LONGEST_WAIT_SECONDS = 3600
Result = TypeVar("Result")


@dataclass(eq=False, slots=True)
class Ticket:
    """A request's place in the queue. It is taken before tokenising, so aborts are never lost."""

    request_id: str
    num_completions: int
    stream: Sink


class Worker:
    """Any thread may call the public methods. Their effects reach the engine between steps."""

    def __init__(self, engine: LLMEngine, max_queue_size: int) -> None:
        self.stats = engine.stats()
        self.max_queue_size = max_queue_size
        self._lock = threading.RLock()  # the garbage collector may close a stream at any point
        self._tickets: dict[str, Ticket] = {}  # until they finish or are aborted
        self._owed: set[Ticket] = set()  # until their readers have a last output, or have left
        self._queue_size = 0
        self._error: EngineStoppedError | None = None
        self._commands: queue.SimpleQueue[tuple[Callable[[], object], Future[None]] | None]
        self._commands = queue.SimpleQueue()

        # Only the thread touches these.
        self._engine = engine
        self._running: dict[str, tuple[Ticket, Request]] = {}
        engine._keeper.pins.on_release = lambda: self.call(self._take_stats)
        engine._report_faults(self.call)  # so that an idle engine, too, fails at once
        self._thread = threading.Thread(target=self._run, name="pagedkv-engine", daemon=True)
        self._thread.start()

    def check_health(self) -> None:
        if self._error is not None:
            raise copy_of(self._error)

    def reserve(self, tickets: Sequence[Ticket]) -> None:
        """Take places in the queue: all of them, or none."""
        size = sum(ticket.num_completions for ticket in tickets)
        if size > self.max_queue_size:
            raise InvalidArgumentError(
                f"n times the number of prompts is {size:,}, "
                f"but max_queue_size is {self.max_queue_size:,}"
            )
        with self._lock:
            self.check_health()
            for ticket in tickets:
                if ticket.request_id in self._tickets:
                    shown = reprlib.repr(ticket.request_id)
                    raise InvalidArgumentError(
                        f"request_id {shown} belongs to an unfinished request"
                    )
            if self._queue_size + size > self.max_queue_size:
                raise QueueFullError(
                    f"the queue holds {self._queue_size:,} of at most {self.max_queue_size:,} "
                    "completions; try again later"
                )
            self._queue_size += size
            self._tickets.update((ticket.request_id, ticket) for ticket in tickets)
            self._owed.update(tickets)

    def start(self, tickets: Sequence[Ticket], requests: Sequence[Request]) -> None:
        self.call(lambda: self._start(tickets, requests))

    def abort(self, request_ids: Iterable[str]) -> Future[None]:
        """End requests, and tell their readers. The ids can be used again at once."""
        with self._lock:
            return self._withdraw(
                [self._tickets[id_] for id_ in self._tickets.keys() & request_ids]
            )

    def abandon(self, tickets: Sequence[Ticket]) -> None:
        """End requests whose reader has left, whether or not they were started."""
        with self._lock:
            self._owed.difference_update(tickets)
            self._withdraw(tickets)

    def call(self, command: Callable[[], object]) -> Future[None]:
        """The future is done once the thread has run `command`, or has stopped."""
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()  # so that a cancelled caller cannot cancel it
        with self._lock:
            if self._error is None:
                self._commands.put((command, done))
            else:
                done.set_result(None)
        return done

    def ask(self, question: Callable[[], Result]) -> Future[Result]:
        """Like `call`, but the result or the error goes to the caller, and the engine goes on."""
        answer: Future[Result] = Future()
        answer.set_running_or_notify_cancel()

        def command() -> None:
            try:
                result = question()
            except Exception as error:
                answer.set_exception(error)
            else:
                self._take_stats()
                answer.set_result(result)

        def fail_if_unanswered(_: object) -> None:
            if not answer.done():
                answer.set_exception(
                    copy_of(self._error or EngineStoppedError("the engine failed"))
                )

        self.call(command).add_done_callback(fail_if_unanswered)
        return answer

    def stop(self) -> None:
        """Shut the engine down after the current step."""
        self._commands.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _withdraw(self, tickets: Sequence[Ticket]) -> Future[None]:
        for ticket in tickets:
            self._release(ticket)
        return self.call(lambda: self._abort(tickets))

    def _release(self, ticket: Ticket) -> None:
        if self._tickets.get(ticket.request_id) is ticket:
            del self._tickets[ticket.request_id]
            self._queue_size -= ticket.num_completions

    def _run(self) -> None:
        error = EngineStoppedError("the engine has been shut down")
        try:
            while self._run_commands():
                outputs = self._engine.step()
                self._deliver([(self._running[each.request_id][0], each) for each in outputs])
        except BaseException as cause:
            logger.exception("the engine has failed, and takes no more work")
            traceback.clear_frames(cause.__traceback__)  # their tensors would outlive the engine
            error = EngineStoppedError(f"the engine has failed: {type(cause).__name__}: {cause}")
            error.__cause__ = cause
        self._fail_all(error)
        self._engine.shutdown()
        self.stats = self._engine.stats()

    def _run_commands(self) -> bool:
        """Run the commands that have come, and wait for more while idle. False means stop."""
        # Counting first lets a step through even if commands keep coming.
        num_left = self._commands.qsize()
        while num_left > 0 or not self._running or self._engine.is_sleeping():
            if self._engine.is_sleeping():
                self._send_withheld()
            if not self._run_command():
                return False
            num_left = num_left - 1 if num_left else self._commands.qsize()
        return True

    def _run_command(self) -> bool:
        seconds = min(self._engine._keeper.seconds_until_due(), LONGEST_WAIT_SECONDS)
        try:
            entry = self._commands.get(timeout=max(seconds, IDLE_POLL_SECONDS))
        except queue.Empty:
            self._take_stats()  # which also lets pins expire, and the tiers move on
            return True
        if entry is None:
            return False
        command, done = entry
        try:
            command()
        finally:
            done.set_result(None)
        return True

    def _take_stats(self) -> None:
        self.stats = self._engine.stats()

    def _start(self, tickets: Sequence[Ticket], requests: Sequence[Request]) -> None:
        aborted = []
        for ticket, request in zip(tickets, requests, strict=True):
            if self._tickets.get(ticket.request_id) is ticket:
                request.pause = ticket.stream.pause
                self._engine.submit(request)
                self._running[ticket.request_id] = ticket, request
            else:
                aborted.append((ticket, _aborted_output(request)))
        self._deliver(aborted)

    def _abort(self, tickets: Sequence[Ticket]) -> None:
        aborted = []
        for ticket in tickets:
            if (request := self._running_request(ticket)) is not None:
                self._engine.abort_request(ticket.request_id)
                aborted.append((ticket, _aborted_output(request)))
        self._deliver(aborted)

    def _running_request(self, ticket: Ticket) -> Request | None:
        """`None` if it has yet to start or has ended, in which case its id may be another's."""
        holder, request = self._running.get(ticket.request_id, (None, None))
        return request if holder is ticket else None

    def _deliver(self, outputs: list[tuple[Ticket, RequestOutput]]) -> None:
        """The books come first, so that a reader who sees an end finds the id and blocks free."""
        self._take_stats()
        with self._lock:
            for ticket, output in outputs:
                if output.finished:
                    self._release(ticket)
                    self._owed.discard(ticket)
                    if self._running_request(ticket) is not None:
                        del self._running[ticket.request_id]
        wake([ticket.stream.put(output) for ticket, output in outputs])

    def _send_withheld(self) -> None:
        """Give resting readers the tokens that the next step would have, since none will come."""
        for ticket, request in self._running.values():
            state = request.state
            if not state.finished and (output := state.take_output()) is not None:
                wake([ticket.stream.put(output)])

    def _fail_all(self, error: EngineStoppedError) -> None:
        with self._lock:
            self._error = error
            owed, self._owed = self._owed, set()
            self._tickets.clear()
        with contextlib.suppress(Exception):  # making an output may be what has failed
            self._send_withheld()
        self._running.clear()
        wake([ticket.stream.fail(error) for ticket in owed])
        while not self._commands.empty():
            if (entry := self._commands.get()) is not None:
                entry[1].set_result(None)


def _aborted_output(request: Request) -> RequestOutput:
    request.state.finish("abort")
    output = request.state.take_output()
    assert output is not None  # it was unfinished, so something has just changed
    return output
