"""Guess which replica holds a request's prefix, from the requests that each has been sent.

It compares the requests' text, so it needs no tokenizer and no word from the engines. A wrong guess
costs only time.
"""

import collections
import hashlib
import itertools
import json
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import pydantic_core

SHORTEST_STEP = 64  # bytes between marks
STEP_SHARE = 32  # further in, a step is 1/32 of what came before, so 4 MiB have under 300 marks
MAX_PARTS = 4096  # the server takes no more messages
MAX_MARKS = 2**17  # that are remembered of one replica
FREE_BRANCHES = 2
BYTES_FOR_A_BRANCH = 1024

Replica = TypeVar("Replica", bound=Hashable)


class Mark(NamedTuple):
    """A place in a request: the bytes before it, and their digest."""

    length: int
    digest: bytes


def marks_of(body: bytes) -> list[Mark]:
    """Two requests share marks as far as they share a prefix. It is the server that refuses one."""
    try:
        fields = pydantic_core.from_json(body)
    except ValueError:
        return []
    if not isinstance(fields, dict):
        return []
    digest = hashlib.blake2s(_encode(fields.get("cache_salt")), digest_size=8)
    marks, length = [], 0
    for part, is_whole in itertools.islice(_parts(fields), MAX_PARTS):
        start = 0
        while start < len(part):
            step = max(SHORTEST_STEP, length // STEP_SHARE)
            piece = part[start : start + step]
            if len(piece) < step and not is_whole:
                break
            digest.update(piece)
            start, length = start + step, length + len(piece)
            marks.append(Mark(length, digest.digest()))
    return marks


def _parts(fields: dict[str, Any]) -> Iterator[tuple[bytes, bool]]:
    """The prompt in order, and for each part whether the next turn would have the same end."""
    for name in ("tools", "instructions"):
        if fields.get(name):
            yield _encode(fields[name]), True
    messages = fields.get("messages") or fields.get("input")
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if isinstance(messages, list):
        yield from ((_encode(message), True) for message in messages)
    elif prompt := fields.get("prompt"):
        is_many = isinstance(prompt, list) and isinstance(prompt[0], str | list)
        yield _encode(prompt[0] if is_many else prompt)[:-1], False  # without its " or ]


def _encode(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True, ensure_ascii=False, separators=(",", ":")).encode()


class _Memory:
    """One replica's marks, oldest first, each with the number of ways in which requests went on."""

    def __init__(self) -> None:
        self.branches: collections.OrderedDict[bytes, int] = collections.OrderedDict()
        self.last_start = 0  # when it was last given a request that was no next turn

    def count_known(self, marks: Sequence[Mark]) -> int:
        return sum(1 for _ in itertools.takewhile(lambda mark: mark.digest in self.branches, marks))

    def claim(self, marks: Sequence[Mark]) -> int:
        """The bytes that it holds of a request, or 0 if they are common enough to be everywhere.

        Or else one system prompt would draw every conversation to one replica and its one pool.
        The longer a prefix, the more it costs to compute again, and the more branches it keeps.
        """
        if not (known := self.count_known(marks)):
            return 0
        length, digest = marks[known - 1]
        is_common = self.branches[digest] >= FREE_BRANCHES + length // BYTES_FOR_A_BRANCH
        return 0 if is_common and known < len(marks) else length

    def add(self, marks: Sequence[Mark], now: int) -> None:
        known = self.count_known(marks)
        if known < len(marks) and (not known or self.branches[marks[known - 1].digest]):
            self.last_start = now
        # Backwards, so that a prefix is forgotten after what follows it.
        for index, (_, digest) in reversed(list(enumerate(marks))):
            is_new_branch = known <= index + 1 < len(marks)
            self.branches[digest] = self.branches.pop(digest, 0) + is_new_branch
        while len(self.branches) > MAX_MARKS:
            self.branches.popitem(last=False)


class Directory(Generic[Replica]):
    """What each replica has been sent."""

    def __init__(self, max_imbalance: int) -> None:
        self._max_imbalance = max_imbalance
        self._memories: dict[Replica, _Memory] = {}
        self._clock = itertools.count(1)

    def rank(self, marks: Sequence[Mark], loads: Mapping[Replica, int]) -> list[Replica]:
        """Best first. `loads` has the unfinished requests of every replica that is left."""
        self._memories = {each: self._memories.get(each) or _Memory() for each in loads}
        busy_above = min(loads.values()) + self._max_imbalance

        def order(replica: Replica) -> tuple[int, ...]:
            load, memory = loads[replica], self._memories[replica]
            return load > busy_above, -memory.claim(marks), load, memory.last_start

        return sorted(loads, key=order)

    def note(self, marks: Sequence[Mark], replica: Replica) -> None:
        """Noting a request twice changes nothing."""
        if replica in self._memories:
            self._memories[replica].add(marks, next(self._clock))
