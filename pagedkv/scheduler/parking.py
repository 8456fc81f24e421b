"""Sequences that stand aside while blocks of theirs are brought into the prefix cache."""

from collections.abc import Hashable
from typing import Protocol

from pagedkv.cache import BlockTableManager
from pagedkv.cache.prefix import Prefix
from pagedkv.scheduler.request import Sequence


class Supplier(Protocol):
    """Fills the prefix cache from elsewhere. A waiter is `(request_id, sample)`."""

    @property
    def is_busy(self) -> bool:
        """Whether waiters or blocks will come back without any step."""
        ...

    def begin(self, waiter: Hashable, prefix: Prefix, *, is_new: bool) -> bool:
        """Say whether `waiter`, which fits the pool now, should wait for a longer hit.

        One that is not new was running before.
        """
        ...

    def take_ready(self) -> list[Hashable]:
        """Those that wait no longer. Each comes to `begin` again."""
        ...

    def leave(self, waiter: Hashable) -> None:
        """`waiter` is admitted, or has ended."""
        ...


class Parking:
    """Others pass a parked sequence, but leave free the blocks that it will need."""

    def __init__(self, tables: BlockTableManager, supplier: Supplier | None) -> None:
        self.num_owed = 0
        self._tables = tables
        self._supplier = supplier
        self._parked: dict[Hashable, tuple[Sequence, int]] = {}  # with what each is owed

    def __len__(self) -> int:
        return len(self._parked)

    def park(self, sequence: Sequence, prefix: Prefix, num_needed: int) -> bool:
        if self._supplier is None:
            return False
        waiter, num_free = (sequence.request.id, sequence.sample), self._tables.num_free_blocks
        if not self._supplier.begin(waiter, prefix, is_new=not sequence.output):
            return False
        num_owed = max(0, num_needed - (num_free - self._tables.num_free_blocks))
        self._parked[waiter] = sequence, num_owed
        self.num_owed += num_owed
        return True

    def take_ready(self) -> list[Sequence]:
        if self._supplier is None:
            return []
        return [self._take(each) for each in self._supplier.take_ready() if each in self._parked]

    def leave(self, sequence: Sequence) -> None:
        if self._supplier is not None:
            waiter = sequence.request.id, sequence.sample
            if waiter in self._parked:
                self._take(waiter)
            self._supplier.leave(waiter)

    def _take(self, waiter: Hashable) -> Sequence:
        sequence, num_owed = self._parked.pop(waiter)
        self.num_owed -= num_owed
        return sequence
