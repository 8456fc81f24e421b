"""What the tiers need of those who move and keep the bytes."""

from collections.abc import Sequence
from typing import Protocol


class KVStore(Protocol):
    """Bytes by name. Several threads call it at once, and any call may raise or be slow.

    It may drop whatever it likes. What it returns is checked, so it can cause only misses.
    """

    def __contains__(self, name: str, /) -> bool: ...

    def get(self, name: str, /) -> bytes | None: ...

    def put(self, name: str, data: bytes, /) -> None: ...


class Ticket(Protocol):
    """Copies that are under way."""

    def done(self) -> bool: ...

    def wait(self) -> None:
        """Any thread may call this."""
        ...


class Copier(Protocol):
    """Copies between the pool's blocks and the slots of host memory, and never waits."""

    num_slots: int
    block_bytes: int

    def save(self, pairs: Sequence[tuple[int, int]]) -> Ticket:
        """Start copying each (block, slot) to the host. The blocks are written already."""
        ...

    def load(self, pairs: Sequence[tuple[int, int]]) -> Ticket:
        """Copy each (block, slot) from the host, after the steps that are launched so far."""
        ...

    def fence(self, ticket: Ticket) -> None:
        """Make the steps that are launched from now on wait for `ticket`."""
        ...

    def wait(self) -> None:
        """Return when all copies have ended."""
        ...

    def view(self, slot: int) -> memoryview:
        """The bytes of a slot, for any thread."""
        ...
