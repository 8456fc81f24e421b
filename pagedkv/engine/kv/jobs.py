"""Things to do with a prefix, at a moment when all of it is in the pool."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from pagedkv.cache.keyed import KeyedPool
from pagedkv.cache.prefix import Prefix
from pagedkv.engine.prompts import Prompt
from pagedkv.errors import OutOfBlocksError, PagedKVError

Result = TypeVar("Result")


class Job(Generic[Result]):
    """If `try_now` fails, a request computes `prompt` and then calls `finish`.

    Both run in the engine's thread. A refusal is kept for `result`, so that it harms no step.
    """

    def __init__(
        self,
        pool: KeyedPool,
        prompt: Prompt,
        action: Callable[[Prefix], Result],
        check: Callable[[Prefix], object] = lambda prefix: None,
    ) -> None:
        self._pool, self._action, self._check = pool, action, check
        self._prefix = pool.prefix(prompt.token_ids, prompt.salt)
        self._num_columns = len(prompt.token_ids) // pool.tables.block_size
        self._outcome: Future[Result] = Future()
        # With one token more, all whole blocks can be a hit in a lower tier.
        token_ids = prompt.token_ids[: self._num_columns * pool.tables.block_size + 1]
        self.prompt: dict[str, Any] = {"prompt_token_ids": token_ids, "cache_salt": prompt.salt}

    def try_now(self) -> bool:
        """Whether the job has ended, with nothing to compute."""
        pool, prefix = self._pool, self._prefix
        try:
            self._check(prefix)
        except PagedKVError as error:
            self._outcome.set_exception(error)
            return True
        if all(pool.has(prefix, count) for count in pool.whole_lengths(prefix)):
            self.finish()
        return self._outcome.done()

    def finish(self) -> None:
        try:
            if not self._pool.has(self._prefix, self._num_columns):
                raise OutOfBlocksError(
                    "the prompt was computed, but did not stay cached: the pool is too full for "
                    "it, or the prefix cache was reset"
                )
            self._outcome.set_result(self._action(self._prefix))
        except (PagedKVError, MemoryError) as error:
            self._outcome.set_exception(error)

    def result(self) -> Result:
        if not self._outcome.done():
            raise OutOfBlocksError("the request that was to compute the prompt was aborted")
        return self._outcome.result()

    def abandon(self, undo: Callable[[Result], object]) -> None:
        """Have `undo` take the result, now or when it comes."""
        self._outcome.add_done_callback(lambda done: done.exception() or undo(done.result()))
