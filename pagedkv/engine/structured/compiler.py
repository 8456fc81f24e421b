"""Compile grammars in the background, each once."""

import collections
import functools
import queue
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par

from pagedkv.engine.structured import guidance
from pagedkv.engine.structured.params import GrammarSource
from pagedkv.engine.structured.trial import Trial
from pagedkv.errors import ConstraintError, EngineStoppedError, GrammarError

MAX_COMPILE_SECONDS = 5.0
NUM_CACHED = 256
NUM_COMPILERS = 2  # so that one slow grammar holds up no other


class Grammar:
    """The constraint that a grammar puts on a completion. Once it is met, only an EOS may come."""

    def __init__(self, start: LLMatcher) -> None:
        self._start = start  # shared, and never advanced

    def __deepcopy__(self, memo: object) -> "Grammar":
        return Grammar(self.matcher.deep_copy() if "matcher" in vars(self) else self._start)

    @functools.cached_property
    def matcher(self) -> LLMatcher:
        """A copy can be large, so a completion that only waits has none."""
        return self._start.deep_copy()

    def fill_mask(self, out: np.ndarray) -> None:
        out &= np.frombuffer(self.matcher.compute_bitmask(), np.int32, len(out))
        self.check()

    def accept(self, token_id: int) -> None:
        if not self.matcher.consume_token(token_id):
            self.check()

    def check(self) -> None:
        if self.matcher.is_error():
            cause = guidance.cause_in(self.matcher.get_error())
            raise ConstraintError(f"the grammar cannot go on: {cause}")

    @staticmethod
    def fill_lines(grammars: dict[int, "Grammar"], out: np.ndarray) -> None:
        """Fill many lines of `out` in one call. Each of them needs a `check` afterwards.

        A call for each would let go of the interpreter, and then wait for a busy server's thread.
        """
        matchers = [(grammar.matcher, line) for line, grammar in grammars.items()]
        fill_next_token_bitmask_par(_mask_threads(), matchers, out)


class Compiler:
    """For one tokenizer and model. Any thread may call it."""

    def __init__(self, tokenizer: guidance.TokenizerSource) -> None:
        self._source = tokenizer
        self._tokenizer: LLTokenizer | None = None
        self._loading, self._lock = threading.Lock(), threading.Lock()
        self._cache: collections.OrderedDict[GrammarSource, Future[Grammar]]
        self._cache = collections.OrderedDict()
        self._threads = ThreadPoolExecutor(NUM_COMPILERS, "pagedkv-grammar")
        trials = [Trial(tokenizer, MAX_COMPILE_SECONDS) for _ in range(NUM_COMPILERS)]
        self._idle: queue.LifoQueue[Trial] = (
            queue.LifoQueue()
        )  # one is started until two are needed
        for trial in trials:
            self._idle.put(trial)
        self._close_trials = weakref.finalize(self, lambda: [trial.close() for trial in trials])

    def start(self, source: GrammarSource) -> Future[Grammar]:
        """The result is shared, so copy it. Cancelling the future has no effect."""
        with self._lock:
            future = self._cache.get(source)
            if future is None or (future.done() and future.exception()):  # time may have been short
                future = Future()
                future.set_running_or_notify_cancel()
                job = self._threads.submit(self._compile, source)
                job.add_done_callback(functools.partial(_pass_on, future))
                self._cache[source] = future
            self._cache.move_to_end(source)
            if len(self._cache) > NUM_CACHED:
                self._cache.popitem(last=False)
            return future

    def close(self) -> None:
        """It waits for the grammars that are being compiled, and fails those that are queued."""
        self._threads.shutdown(cancel_futures=True)
        self._close_trials()

    def _compile(self, source: GrammarSource) -> Grammar:
        tokenizer = self._load_tokenizer()
        trial = self._idle.get()
        try:
            grammar = trial.run(source)
        finally:
            self._idle.put(trial)
        return Grammar(guidance.start_matcher(tokenizer, grammar))

    def _load_tokenizer(self) -> LLTokenizer:
        with self._loading:
            if self._tokenizer is None:
                try:
                    self._tokenizer = guidance.load_tokenizer(self._source)
                except ValueError as error:
                    message = f"structured_outputs: this tokenizer is not supported: {error}"
                    raise GrammarError(message) from None
            return self._tokenizer


def _pass_on(future: Future[Grammar], job: Future[Grammar]) -> None:
    if job.cancelled():
        future.set_exception(EngineStoppedError("the engine has been shut down"))
    elif (error := job.exception()) is not None:
        future.set_exception(error)
    else:
        future.set_result(job.result())


@functools.cache
def _mask_threads() -> LLExecutor:
    return LLExecutor()  # four fifths of the cores that the process may use, and at most 32
