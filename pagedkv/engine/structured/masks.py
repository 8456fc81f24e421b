"""Bit masks over a vocabulary, and the constraints that need no grammar."""

import collections
import copy
from collections.abc import Iterable, Sequence

import numpy as np

from pagedkv.engine.structured.params import Constraint


def num_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


def forbid(out: np.ndarray, token_ids: Iterable[int]) -> None:
    ids = np.fromiter(token_ids, np.int64)
    np.bitwise_and.at(out, ids // 32, ~(1 << (ids % 32)).astype(np.int32))


class AllowedTokens:
    def __init__(self, token_ids: Iterable[int], vocab_size: int) -> None:
        others = np.full(num_words(vocab_size), -1, np.int32)
        forbid(others, token_ids)
        self._mask = ~others

    def __deepcopy__(self, memo: object) -> "AllowedTokens":
        return self

    def fill_mask(self, out: np.ndarray) -> None:
        out &= self._mask

    def accept(self, token_id: int) -> None:
        pass


class BannedSequences:
    """Forbids a sequence's last token wherever the output ends with all of its others."""

    def __init__(self, sequences: Iterable[Sequence[int]]) -> None:
        self._endings = collections.defaultdict(list)
        for *others, last in sequences:
            self._endings[tuple(others)].append(last)
        self._lengths = {len(others) for others in self._endings}
        self._longest = max(self._lengths, default=0)
        self._recent: tuple[int, ...] = ()

    def __deepcopy__(self, memo: object) -> "BannedSequences":
        return copy.copy(self)

    def fill_mask(self, out: np.ndarray) -> None:
        count = len(self._recent)
        tails = (self._recent[count - length :] for length in self._lengths if length <= count)
        forbid(out, (last for tail in tails for last in self._endings.get(tail, ())))

    def accept(self, token_id: int) -> None:
        if self._longest:
            self._recent = (*self._recent, token_id)[-self._longest :]


class AllOf:
    def __init__(self, parts: Sequence[Constraint]) -> None:
        self._parts = parts

    def fill_mask(self, out: np.ndarray) -> None:
        for part in self._parts:
            own = np.full_like(out, -1)  # a user's may also set bits
            part.fill_mask(own)
            out &= own

    def accept(self, token_id: int) -> None:
        for part in self._parts:
            part.accept(token_id)
