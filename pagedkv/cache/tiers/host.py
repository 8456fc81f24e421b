"""Which slot of host memory holds which key."""

from collections import Counter, OrderedDict
from collections.abc import Iterable

from pagedkv.cache.checks import ensure
from pagedkv.cache.events import EventLog


class HostSlots:
    """A slot is locked while anything reads or writes it. Of the others, the oldest is reused."""

    def __init__(self, num_slots: int, events: EventLog) -> None:
        self.num_slots = num_slots
        self._events = events
        self.clear(still_locked=())

    def __contains__(self, key: object) -> bool:
        return key in self.slots

    def take(self) -> int | None:
        """A locked slot with no key, or `None` if all are locked."""
        if self._blank:
            slot = self._blank.pop()
        elif self._idle:
            slot, _ = self._idle.popitem(last=False)
            key = self._keys.pop(slot)
            del self.slots[key]
            self._events.record("removed", "host", key)
        else:
            return None
        self._locks[slot] = 1
        return slot

    def name(self, slot: int, key: bytes) -> None:
        """Make a slot from `take` findable, unless another has `key` by now."""
        if key not in self.slots:
            self.slots[key], self._keys[slot] = slot, key
            self._events.record("stored", "host", key)

    def touch(self, key: bytes) -> bool:
        """Put `key` last in the order of reuse, and say whether it is here."""
        slot = self.slots.get(key)
        if slot is not None and slot in self._idle:
            self._idle.move_to_end(slot)
        return slot is not None

    def lock(self, key: bytes) -> int:
        slot = self.slots[key]
        self._idle.pop(slot, None)
        self._locks[slot] += 1
        return slot

    def unlock(self, slot: int, *, is_spare: bool = False) -> None:
        """A spare, whose key is in the pool too, is reused first. So the two sizes add up."""
        self._locks[slot] -= 1
        if self._locks[slot]:
            return
        del self._locks[slot]
        if slot in self._keys:
            self._idle[slot] = None
            self._idle.move_to_end(slot, last=not is_spare)
        else:
            self._blank.append(slot)

    def clear(self, still_locked: Iterable[int]) -> None:
        """Forget every key, and all locks but these. It works after an interrupted call."""
        self.slots: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._locks = Counter(still_locked)
        self._blank = [slot for slot in reversed(range(self.num_slots)) if slot not in self._locks]

    def check(self, locked: Iterable[int]) -> None:
        ensure(self._locks == Counter(locked), "a host slot is locked by nobody, or not locked")
        ensure(
            sorted([*self._blank, *self._idle, *self._locks]) == list(range(self.num_slots)),
            "a host slot is lost, or listed twice",
        )
        ensure(
            {slot: key for key, slot in self.slots.items()} == self._keys
            and self._idle.keys() <= self._keys.keys()
            and self._keys.keys().isdisjoint(self._blank),
            "the host's index contradicts itself",
        )
