"""Continuous batching: requests go in, steps come out, and sampled tokens come back."""

import functools
import itertools
import operator
from collections import abc, deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from pagedkv.cache import BlockTableManager
from pagedkv.cache.checks import as_ids, as_integer, check_hashable
from pagedkv.cache.prefix import Prefix, Salt, root_key
from pagedkv.errors import ContextLengthError, InvalidArgumentError, OutOfBlocksError
from pagedkv.scheduler.batcher import Batcher
from pagedkv.scheduler.parking import Supplier
from pagedkv.scheduler.request import Epoch, Request, Sequence
from pagedkv.scheduler.step import NO_TOKEN, Step, Updates
from pagedkv.scheduler.step_builder import StepBuilder
from pagedkv.scheduler.waiting import WaitingQueue

MAX_SAMPLES = 2**16

# Most requests stop on the same tokens. One set for all of them stays in the processor's cache.
_shared_set = functools.lru_cache(maxsize=16)(frozenset[int])


@dataclass(frozen=True, slots=True)
class SchedulerStats:
    """The sequences now (a request has `n`), and counts since the scheduler was made."""

    num_running: int
    num_waiting: int
    num_preemptions: int
    num_prompt_tokens: int
    """Of the requests admitted so far, each counted once."""
    num_cached_tokens: int
    """Those of them that the prefix cache supplied."""
    num_generated_tokens: int
    num_guessed_tokens: int = 0
    """Computed by steps that look ahead, beyond one token for each entry."""
    num_accepted_tokens: int = 0
    """Those of them that gained a token."""


class Scheduler:
    """Decides which tokens of which requests run in each step. It takes `tables` for its own.

    Scheduling needs only counts, so a step can be scheduled while earlier ones still run::

        host     schedule 1 | schedule 2 | commit 1 | schedule 3 | commit 2 | ...
        device              | run 1            | run 2                 | run 3 ...

    Committing each step before scheduling the next gives the same tokens. A call that raises
    `InvalidArgumentError` has changed nothing. Not thread-safe.
    """

    def __init__(
        self,
        tables: BlockTableManager,
        *,
        max_num_seqs: int,
        max_num_batched_tokens: int,
        max_model_len: int,
        max_tokens_beside_streams: int | None = None,
        queue: Callable[[], WaitingQueue] = WaitingQueue,
        supplier: Supplier | None = None,
        num_lookahead: int = 0,
    ) -> None:
        """`queue` makes what orders the waiting, and `supplier` brings blocks into the cache.

        `max_tokens_beside_streams` is a smaller budget for steps that decode a streamed request.
        """
        if not isinstance(tables, BlockTableManager):
            raise InvalidArgumentError(f"tables must be a BlockTableManager, not {tables!r}")
        self.tables = tables
        self.max_num_seqs = as_integer("max_num_seqs", max_num_seqs, low=1)
        self.max_num_batched_tokens = as_integer(
            "max_num_batched_tokens", max_num_batched_tokens, low=1
        )
        self.max_model_len = as_integer("max_model_len", max_model_len, low=2)
        budget = self.max_num_batched_tokens
        # With no more rows than tokens, every running sequence can decode in every step.
        self._num_rows = min(self.max_num_seqs, budget)
        self._max_beside_streams = as_integer(
            "max_tokens_beside_streams",
            budget if max_tokens_beside_streams is None else max_tokens_beside_streams,
            low=self._num_rows,
            high=budget,
        )
        self._queue, self._supplier = queue, supplier
        self._requests: dict[Hashable, Request] = {}
        self._batcher = self._new_batcher()
        self._in_flight: deque[Step] = deque()
        self._committing: tuple[Step, Updates] | None = None  # outlives an interrupt
        self._arrivals = itertools.count()
        self._num_sequences = 0
        self._num_prompt_tokens = self._num_cached_tokens = self._num_generated_tokens = 0
        self._num_guessed_tokens = self._num_accepted_tokens = 0
        self._num_looking_ahead = 0  # of the steps in flight
        self.num_lookahead = num_lookahead

    @property
    def num_lookahead(self) -> int:
        """How many guessed tokens may follow each decode's own. It can change between steps."""
        return self._num_lookahead

    @num_lookahead.setter
    def num_lookahead(self, count: int) -> None:
        count = as_integer("num_lookahead", count)
        if count and self.tables.has_state:
            raise InvalidArgumentError(
                "num_lookahead must be 0 with recurrent state, which cannot give a token back"
            )
        self._num_lookahead = count

    @property
    def num_running(self) -> int:
        return len(self._batcher.running)

    def __contains__(self, request_id: Hashable) -> bool:
        """Whether some sample of the request is unfinished."""
        return request_id in self._requests

    def has_unfinished_requests(self) -> bool:
        return bool(self._requests)

    def add(
        self,
        request_id: Hashable,
        token_ids: Iterable[int],
        *,
        max_tokens: int | None,
        min_tokens: int = 0,
        stop_token_ids: Iterable[int] = (),
        n: int = 1,
        priority: int = 0,
        salt: Salt = None,
        reuse_prefix: bool = True,
        max_cached_tokens: int | None = None,
        is_streamed: bool = True,
    ) -> None:
        """Queue a request.

        Args:
            request_id: Any hashable that no unfinished request has.
            token_ids: The prompt. It must fit the pool and be shorter than `max_model_len`.
            max_tokens: The most tokens to generate. `max_model_len` and the pool also limit that.
                With 0 the prompt is only computed, as for scoring, and may fill `max_model_len`.
            min_tokens: Stop tokens do not count among the first so many tokens.
            stop_token_ids: Tokens that end a sample. The one that does is part of its output.
            n: How many samples to draw. They share the prompt's blocks.
            priority: Lower runs first.
            salt: Only requests with equal salt share cached blocks.
            reuse_prefix: If false, sample 0 computes every prompt token, as prompt logprobs need.
            max_cached_tokens: Sample 0 computes every prompt token after so many.
            is_streamed: Whether someone waits for each token, and not only for the last.
        """
        check_hashable("request_id", request_id)
        if request_id in self._requests:
            raise InvalidArgumentError(f"request_id {request_id!r} is already in use")
        request = self._new_request(
            token_ids,
            max_tokens=max_tokens,
            min_tokens=min_tokens,
            stop_token_ids=stop_token_ids,
            n=n,
            priority=priority,
            salt=salt,
            reuse_prefix=reuse_prefix,
            max_cached_tokens=max_cached_tokens,
            is_streamed=is_streamed,
        )
        request.id = request_id
        for sample in range(request.n):
            rank = (request.priority, next(self._arrivals))
            request.unfinished[sample] = Sequence(request, sample, rank)
        self._requests[request_id] = request
        self._enqueue(request)

    def validate(self, token_ids: Iterable[int], **options: Any) -> None:
        """Raise what `add` would raise for this prompt and these keywords, and change nothing."""
        self._new_request(token_ids, **options)

    def schedule(self) -> Step | None:
        """The next step, or `None` if no request is left, or all wait for a step or for blocks."""
        budgets = self.max_num_batched_tokens, self._max_beside_streams
        builder = StepBuilder(self._batcher.rows, *budgets)
        self._batcher.fill(builder)
        if self._num_lookahead:
            self._batcher.look_ahead(builder, self._num_lookahead)
        num_shared, has_bounds = self._batcher.num_shared_blocks, self._num_looking_ahead > 0
        step = builder.finish(self.tables.block_size, num_shared, self._in_flight, has_bounds)
        if step is not None:
            self._in_flight.append(step)
            self._num_looking_ahead += step.num_lookahead > 0
            self._count_prompts(step)
        elif self._requests and not (
            self._in_flight or (self._supplier and self._supplier.is_busy)
        ):
            raise OutOfBlocksError("no request can run: sequences from elsewhere fill the tables")
        return step

    def commit(
        self, step: Step, tokens: Iterable[int], *, counts: Iterable[int] | None = None
    ) -> Updates:
        """Take the tokens that the oldest step in flight sampled, one per sampling entry.

        Tokens are dropped for sequences that finished or were preempted after `step` was scheduled.

        A step that looks ahead takes `1 + step.num_lookahead` tokens for each entry, of which the
        first `counts[entry]` hold: one, and one more for each leading guess that was right.
        """
        if not self._in_flight or step is not self._in_flight[0]:
            raise InvalidArgumentError("step is not the oldest step in flight")
        sampled = as_ids("tokens", tokens)
        if len(sampled) != (num_sampled := step.num_samples * (1 + step.num_lookahead)):
            raise InvalidArgumentError(
                f"tokens has {len(sampled)} entries, but the step samples {num_sampled}"
            )
        runs = _checked_counts(step, counts) if step.num_lookahead or counts is not None else ()
        updates = Updates()
        self._committing = step, updates
        self._in_flight.popleft()
        self._commit_chunks(step, updates)
        num_without_token = len(updates)
        if step.num_lookahead:
            self._append_runs(step, sampled, runs, updates)
        else:
            self._append_tokens(zip(itertools.count(), sampled, step.rows, step._epochs), updates)
        self._num_generated_tokens += len(updates) - num_without_token
        self._committing = None
        return updates

    def finish(self, request_id: Hashable, *, sample: int = 0) -> None:
        """End one sample now, as for a stop string. Does nothing if it has ended."""
        check_hashable("request_id", request_id)
        request = self._requests.get(request_id)
        if request is not None:
            sample = as_integer("sample", sample, high=request.n - 1)
            if sample in request.unfinished:
                self._finish(request.unfinished[sample])

    def abort(self, request_id: Hashable) -> None:
        """End all of a request now. Does nothing if there is no such request."""
        check_hashable("request_id", request_id)
        request = self._requests.get(request_id)
        if request is not None:
            for sequence in list(request.unfinished.values()):
                self._finish(sequence)

    def recover(self) -> list[Hashable]:
        """Start over after a step failed, or after any call here was interrupted.

        Steps in flight are forgotten, every block is freed, and the prefix cache is emptied.
        Requests are queued again with their committed tokens. The exception is those in a step
        whose `commit` was cut short, since the caller may have missed a token of theirs: they are
        dropped, and their ids returned.
        """
        lost = dict.fromkeys(self._half_committed_ids())
        self._requests = {
            request_id: request
            for request_id, request in self._requests.items()
            if request.unfinished and request_id not in lost
        }
        self._in_flight.clear()
        self._num_looking_ahead = 0
        self.tables.reset()
        num_preemptions = self._batcher.num_preemptions
        self._batcher = self._new_batcher()
        self._batcher.num_preemptions = num_preemptions
        self._num_sequences = 0
        for request in self._requests.values():
            self._enqueue(request)
        self._committing = None
        return list(lost)

    def stats(self) -> SchedulerStats:
        return SchedulerStats(
            num_running=self.num_running,
            num_waiting=self._num_sequences - self.num_running,
            num_preemptions=self._batcher.num_preemptions,
            num_prompt_tokens=self._num_prompt_tokens,
            num_cached_tokens=self._num_cached_tokens,
            num_generated_tokens=self._num_generated_tokens,
            num_guessed_tokens=self._num_guessed_tokens,
            num_accepted_tokens=self._num_accepted_tokens,
        )

    def _new_batcher(self) -> Batcher:
        budget = self.max_num_batched_tokens
        return Batcher(self.tables, self._num_rows, budget, self._queue(), self._supplier)

    def _new_request(
        self,
        token_ids: Iterable[int],
        *,
        max_tokens: int | None,
        min_tokens: int = 0,
        stop_token_ids: Iterable[int] = (),
        n: int = 1,
        priority: int = 0,
        salt: Salt = None,
        reuse_prefix: bool = True,
        max_cached_tokens: int | None = None,
        is_streamed: bool = True,
    ) -> Request:
        prompt = as_ids("token_ids", token_ids)
        if max_cached_tokens is not None:
            max_cached_tokens = as_integer("max_cached_tokens", max_cached_tokens)
        max_hit = max_cached_tokens if reuse_prefix else 0
        if max_tokens is not None:
            max_tokens = as_integer("max_tokens", max_tokens)
        max_length = self._max_length(len(prompt), wants_output=max_tokens != 0)
        if max_tokens is not None:
            max_length = min(max_length, len(prompt) + max_tokens)
        return Request(
            prompt=prompt,
            min_length=len(prompt) + as_integer("min_tokens", min_tokens, high=max_tokens),
            max_length=max_length,
            stop_token_ids=_shared_set(tuple(as_ids("stop_token_ids", stop_token_ids))),
            n=as_integer("n", n, low=1, high=MAX_SAMPLES),
            priority=as_integer("priority", priority, low=None),
            prefix=Prefix(prompt, self.tables.block_size, [root_key(salt)], max_hit),
            forks=n > 1 and not self.tables.has_state,
            is_streamed=bool(is_streamed),
        )

    def _max_length(self, num_prompt_tokens: int, *, wants_output: bool) -> int:
        """How long a sequence can get. Raises if the prompt is too long."""
        num_slots = self.tables.max_length
        if num_slots is None:
            num_slots = self.max_model_len
        if not num_prompt_tokens:
            raise InvalidArgumentError("token_ids: the prompt is empty")
        if num_prompt_tokens + wants_output > self.max_model_len:
            fault = "leaves no room for output within" if wants_output else "is more than"
            raise ContextLengthError(
                f"token_ids: the prompt has {num_prompt_tokens} tokens, which {fault} "
                f"max_model_len={self.max_model_len}"
            )
        if num_prompt_tokens > num_slots:
            num_blocks = self.tables.num_blocks // self.tables.num_tables
            each = " for each group of layers" if self.tables.num_tables > 1 else ""
            raise ContextLengthError(
                f"token_ids: the prompt has {num_prompt_tokens} tokens, but the whole KV cache "
                f"holds {num_slots} (num_blocks={num_blocks}{each})"
            )
        return min(self.max_model_len, num_slots + 1)  # the last token needs no slot

    def _enqueue(self, request: Request) -> None:
        for sample, sequence in request.unfinished.items():
            sequence.epoch = None
            if not sequence.output:
                request.unstarted.add(sample)
            self._batcher.waiting.push(sequence)
        request.unstarted.intersection_update(request.unfinished)
        self._num_sequences += len(request.unfinished)

    def _count_prompts(self, step: Step) -> None:
        for admission in step.admissions:
            request = self._requests[admission.request_id]
            if not request.counted:
                request.counted = True
                self._num_prompt_tokens += admission.num_prompt_tokens
                self._num_cached_tokens += admission.num_cached_tokens

    def _commit_chunks(self, step: Step, updates: Updates) -> None:
        """Commit the entries that do not sample. A request for no output ends with its last."""
        for entry in range(step.num_samples, len(step.rows)):
            epoch = step._epochs[entry]
            sequence = epoch.sequence
            if sequence.epoch is not epoch:
                continue
            self._batcher.commit(epoch, step.start_positions[entry] + step.query_lens[entry])
            if epoch.num_committed == sequence.request.max_length:
                updates._fields += sequence.request.id, sequence.sample, NO_TOKEN, "length", entry
                self._finish(sequence)

    def _append_runs(
        self, step: Step, tokens: abc.Sequence[int], counts: Iterable[int], updates: Updates
    ) -> None:
        """Give back the positions of wrong guesses, and append the rest one token at a time."""
        rows, firsts = self._batcher.rows, itertools.count(0, 1 + step.num_lookahead)
        self._num_looking_ahead -= 1
        entries = zip(firsts, counts, step.query_lens, step.rows, step._epochs, strict=False)
        for first, count, length, row, epoch in entries:
            if rows.epochs[row] is epoch:
                rows.num_scheduled[row] -= length - count
                run, before = range(first, first + count), len(updates)
                self._append_tokens(((i, tokens[i], row, epoch) for i in run), updates)
                self._num_guessed_tokens += length - 1
                self._num_accepted_tokens += len(updates) - before - 1

    def _append_tokens(
        self, entries: Iterable[tuple[int, int, int, Epoch]], updates: Updates
    ) -> None:
        rows = self._batcher.rows
        for entry, token_id, row, epoch in entries:
            if rows.epochs[row] is not epoch:
                continue
            output, reason = rows.outputs[row], None
            if len(output) < rows.output_limits[row] and token_id not in rows.stop_token_ids[row]:
                output.append(token_id)
            else:
                reason = self._append_at_boundary(epoch, token_id)
            updates._fields += rows.request_ids[row], rows.samples[row], token_id, reason, entry
            if reason is not None:
                self._finish(epoch.sequence)

    def _append_at_boundary(self, epoch: Epoch, token_id: int) -> str | None:
        """Append a token that may be the first, follow a full block, or be the last."""
        sequence, size = epoch.sequence, self.tables.block_size
        length = sequence.length  # all of these tokens are written now. The new one is not.
        if length % size == 0 or length == epoch.num_admitted:
            self._batcher.commit(epoch, length)
        limit = min((length // size + 1) * size, epoch.num_to_compute)
        self._batcher.rows.output_limits[epoch.row] = limit - len(sequence.request.prompt)
        return sequence.append(token_id)

    def _finish(self, sequence: Sequence) -> None:
        request = sequence.request
        del request.unfinished[sequence.sample]
        if not request.unfinished:
            del self._requests[request.id]
        self._num_sequences -= 1
        self._batcher.remove(sequence)

    def _half_committed_ids(self) -> list[Hashable]:
        if self._committing is None:
            return []
        step, updates = self._committing
        live = [epoch for epoch in step._epochs if epoch.sequence.epoch is epoch]
        return [update.request_id for update in updates] + [
            epoch.sequence.request.id for epoch in live
        ]


def _checked_counts(step: Step, counts: Iterable[int] | None) -> abc.Sequence[int]:
    given = as_ids("counts", () if counts is None else counts)
    limits = step.query_lens if step.num_lookahead else (1,) * step.num_samples
    if len(given) != len(limits) or 0 in given or any(map(operator.gt, given, limits)):
        raise InvalidArgumentError(
            "counts must have a number for each sampling entry, from 1 to 1 + its guesses"
        )
    return given
