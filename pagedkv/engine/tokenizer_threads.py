"""Threads for tokenising, with a queue for each size of job, so short prompts pass long ones."""

import bisect
from collections.abc import Callable, Mapping, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

# The most that each queue but the last takes, in characters. A character is about a microsecond.
SIZE_LIMITS = (2**12, 2**15, 2**18)
THREADS_PER_QUEUE = 2  # more would only multiply the memory that the longest prompts take
ITEM_SIZE = 16  # a message, a prompt or a completion costs as much as this many characters
TOKEN_IDS_PER_CHARACTER = 8

Result = TypeVar("Result")


class TokenizerThreads:
    """A job waits only for others of about its size. Threads start when they are needed."""

    def __init__(self) -> None:
        self._pools = [
            ThreadPoolExecutor(THREADS_PER_QUEUE, f"pagedkv-tokenizer-{index}")
            for index in range(len(SIZE_LIMITS) + 1)
        ]

    def submit(self, function: Callable[[], Result], size: int) -> Future[Result]:
        return self._pools[bisect.bisect_left(SIZE_LIMITS, size)].submit(function)

    def shutdown(self) -> None:
        for pool in self._pools:
            pool.shutdown()


def size_of(*values: Any) -> int:
    """The work in prompts or messages that nobody has checked yet, up to the last limit."""
    size, unseen = 0, list(values)
    while unseen and size <= SIZE_LIMITS[-1]:
        value = unseen.pop()
        if isinstance(value, str):
            size += len(value)
        elif isinstance(value, Mapping | list | tuple) and not _are_token_ids(value):
            size += ITEM_SIZE * len(value)
            if size <= SIZE_LIMITS[-1]:
                unseen += value.values() if isinstance(value, Mapping) else value
        elif isinstance(value, Sized) and getattr(value, "ndim", None) != 0:
            size += len(value) // TOKEN_IDS_PER_CHARACTER
    return size


def _are_token_ids(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], int)
