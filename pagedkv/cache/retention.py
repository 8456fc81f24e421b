"""What each kind of layer still needs of a sequence's earlier tokens."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from pagedkv.cache.checks import as_integer


class Retention(ABC):
    """The rule of a group: layers that keep the same tokens, and so share one block table."""

    @property
    @abstractmethod
    def span(self) -> int | None:
        """The most earlier tokens that a token needs, or `None` if there is no limit."""

    @abstractmethod
    def first_needed(self, length: int) -> int:
        """The first position that the tokens from `length` on need. It never falls."""

    def longest_hit(self, found: Callable[[int], bool], limit: int, block_size: int) -> int:
        """The most leading blocks, up to `limit`, that a sequence can skip.

        `found` says whether a block is cached, by its column. A hit needs only the blocks from
        `first_needed` on, and always its last, so that what was never computed is no hit.
        """
        hit = known = limit  # the columns from `known` up to `hit` are found
        while hit:
            first = min(self.first_needed(hit * block_size) // block_size, hit - 1)
            missing = next((column for column in range(first, known) if not found(column)), None)
            if missing is None:
                break
            hit, known = missing, first
        return hit


@dataclass(frozen=True)
class Full(Retention):
    """Every token sees all earlier ones."""

    @property
    def span(self) -> None:
        return None

    def first_needed(self, length: int) -> int:
        return 0


@dataclass(frozen=True)
class SlidingWindow(Retention):
    """A token sees the last `size` keys, its own among them."""

    size: int

    def __post_init__(self) -> None:
        as_integer("size", self.size, low=1)

    @property
    def span(self) -> int:
        return self.size - 1

    def first_needed(self, length: int) -> int:
        return max(0, length + 1 - self.size)


@dataclass(frozen=True)
class ChunkedWindow(Retention):
    """A token sees the keys in its own aligned chunk of `size` tokens."""

    size: int

    def __post_init__(self) -> None:
        as_integer("size", self.size, low=1)

    @property
    def span(self) -> int:
        return self.size - 1

    def first_needed(self, length: int) -> int:
        return length - length % self.size


@dataclass(frozen=True)
class Recurrent(Retention):
    """Layers whose state sums up all earlier tokens.

    The running state is the runner's, so this group has no block table. The pool holds snapshots
    of the state at block boundaries, each in `num_blocks` blocks, and a hit must end at one.
    """

    num_blocks: int = 1

    def __post_init__(self) -> None:
        as_integer("num_blocks", self.num_blocks, low=1)

    @property
    def span(self) -> int:
        return 0

    def first_needed(self, length: int) -> int:
        return length
