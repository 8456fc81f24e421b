"""What enters and leaves the cache, for a router that sends prompts to where their prefix is."""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from pagedkv.cache.checks import as_ids, as_integer
from pagedkv.cache.keyed import KeyedPool
from pagedkv.cache.prefix import KEY_BYTES, Prefix, Salt, Watcher, root_key
from pagedkv.cache.tables import BlockTableManager

MAX_EVENTS = 2**14

Kind = Literal["stored", "removed", "cleared"]
Tier = Literal["device", "host", "store"]


class KVEvent(NamedTuple):
    """A tier has gained a block, lost one, or lost all."""

    kind: Kind
    tier: Tier
    block_hash: str | None
    """As from `block_hashes`, or `None` if the tier was cleared."""
    group: int
    """The group of layers. The parts of a recurrent state's snapshot follow the last."""


def block_hashes(token_ids: Iterable[int], block_size: int, *, salt: Salt = None) -> list[str]:
    """The names that events give to the full blocks of a prompt."""
    size = as_integer("block_size", block_size, low=1)
    prefix = Prefix(as_ids("token_ids", token_ids), size, [root_key(salt)])
    return [key.hex() for key in prefix.keys(len(prefix.tokens) // size)]


class EventLog(Watcher):
    """Keeps up to `max_events` events until they are taken.

    Past that it records nothing more, and the next `take` describes the whole cache instead. So a
    slow reader is never left with a wrong picture, and with no reader it soon costs nothing.
    """

    def __init__(self, tables: BlockTableManager, *, max_events: int = MAX_EVENTS) -> None:
        self._max_events = as_integer("max_events", max_events)
        pool = KeyedPool(tables)
        self.contents: dict[Tier, Callable[[], Iterable[bytes]]] = {"device": lambda: pool.cached}
        self._events: list[tuple[Kind, Tier, bytes]] | None = None if pool.cached else []
        pool.watch(self)

    def take(self) -> list[KVEvent]:
        """The events since the last call, in order."""
        events = self._events
        if events is None:
            events = []
            for tier, keys in self.contents.items():
                events.append(("cleared", tier, b""))
                events += (("stored", tier, key) for key in keys())
        taken = [
            KVEvent(kind, tier, key[:KEY_BYTES].hex() or None, int(key[KEY_BYTES:] or 0))
            for kind, tier, key in events
        ]
        self._events = []
        return taken

    def record(self, kind: Kind, tier: Tier, key: bytes = b"") -> None:
        if self._events is not None:
            self._events.append((kind, tier, key))
            if len(self._events) > self._max_events:
                self._events = None

    def named(self, block: int, key: bytes, column: int, is_first: bool) -> None:
        if is_first and self._events is not None:
            self.record("stored", "device", key)

    def forgotten(self, block: int, key: bytes, is_last: bool) -> None:
        if is_last and self._events is not None:
            self.record("removed", "device", key)

    def cleared(self) -> None:
        self.record("cleared", "device")
