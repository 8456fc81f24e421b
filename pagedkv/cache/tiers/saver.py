"""The way down: from the pool to host memory, and from there to the store."""

from collections import OrderedDict, deque
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from pagedkv.cache.events import EventLog
from pagedkv.cache.keyed import KeyedPool
from pagedkv.cache.tiers.host import HostSlots
from pagedkv.cache.tiers.protocols import Copier, Ticket
from pagedkv.cache.tiers.store import Call, StoreLink

TICKET_BYTES = 2**26  # whoever waits for one block waits for all of its ticket


class _Write(NamedTuple):
    call: Call
    key: bytes
    slot: int


class Saver:
    """A saved key is findable in the host at once, though its copy has yet to start or to end."""

    def __init__(
        self,
        pool: KeyedPool,
        host: HostSlots,
        copier: Copier,
        store: StoreLink | None,
        events: EventLog,
    ) -> None:
        self._pool, self._host, self._copier = pool, host, copier
        self._store, self._events = store, events
        self.writes: deque[_Write] = deque()
        self._touch: Call | None = None
        self._last_before_touch: Call | None = None  # of the writes
        self.restart()

    def restart(self) -> None:
        """Forget all but the store's writes. No copy may be running."""
        self._unsent: dict[bytes, int] = {}
        self._sent: deque[tuple[Ticket, list[tuple[int, int]]]] = deque()
        self._by_block: dict[int, Ticket] = {}
        self._by_slot: dict[int, Ticket] = {}
        self._exposed: set[int] = set()  # blocks that may be written while a copy reads them
        self._most_keys = self._pool.tables.num_blocks + self._host.num_slots
        self.unstored: deque[bytes] = deque(maxlen=self._most_keys)
        self._used: OrderedDict[bytes, None] = OrderedDict()  # the store has yet to hear of them

    @property
    def is_busy(self) -> bool:
        return bool(self._unsent or self._sent or self.unstored or self._used or self.next_call)

    @property
    def next_call(self) -> Call | None:
        """The one that the store's writer is at."""
        before = self._last_before_touch
        if self._touch is not None and (before is None or before.done()):
            return self._touch
        return self.writes[0].call if self.writes else None

    def note_use(self, keys: Iterable[bytes]) -> None:
        """The last is to stay in the store longest."""
        for key in keys:
            self._used[key] = None
            self._used.move_to_end(key)
        while len(self._used) > self._most_keys:
            self._used.popitem(last=False)

    def is_copying(self, block: int, slot: int) -> bool:
        """Whether a copy reads `block` or writes `slot`. Call `send` first."""
        return block in self._by_block or slot in self._by_slot

    def save(self, key: bytes, block: int) -> bool:
        """Say whether a copy is now due. If every slot is locked, the block is not saved."""
        if self._host.touch(key) or (slot := self._host.take()) is None:
            return False
        self._host.name(slot, key)
        self._host.unlock(slot)  # of more blocks than fit, the last are worth more
        self._unsent[key] = block
        return True

    def expose(self, block: int) -> None:
        self._exposed.add(block)

    def send(self) -> None:
        if not self._unsent:
            return
        host, size = self._host, max(1, TICKET_BYTES // self._copier.block_bytes)
        pairs = [(block, host.lock(key)) for key, block in self._unsent.items() if key in host]
        self._unsent = {}
        for start in range(0, len(pairs), size):
            some = pairs[start : start + size]
            ticket = self._copier.save(some)
            self._sent.append((ticket, some))
            for block, slot in some:
                self._by_block[block] = self._by_slot[slot] = ticket

    def protect(self, loading: Container[int]) -> None:
        """Keep the next step from overwriting what is being saved. A load waits by itself."""
        self.send()
        if self._exposed:
            copying = self._exposed & self._by_block.keys()
            self._exposed = {block for block in copying if block in loading}
            for ticket in {self._by_block[block] for block in copying - self._exposed}:
                self._copier.fence(ticket)

    def collect(self) -> None:
        """Take note of the copies and the writes that have ended."""
        while self._sent and self._sent[0][0].done():
            ticket, pairs = self._sent.popleft()
            for block, slot in pairs:
                if self._by_block.get(block) is ticket:
                    del self._by_block[block]
                del self._by_slot[slot]
                self._host.unlock(slot)
        if self._store and self._touch is not None and self._touch.done():
            self._store.result(self._touch, "note the use of a block")
            self._touch = None
            if self.writes:
                self._store.hear(self.writes[0].call)
        while self._store and self.writes and self.writes[0].call.done():
            call, key, slot = self.writes.popleft()
            self._host.unlock(slot)
            if following := self.next_call:  # they run in turn, so its wait says nothing of it
                self._store.hear(following)
            if self._store.result(call, "write a block"):
                self._events.record("stored", "store", key)

    def write(self) -> None:
        """Hand new blocks to the store. A slow one may lock half of the host's slots."""
        host, cached, most = self._host, self._pool.cached, max(1, self._host.num_slots // 2)
        while self._store and self.unstored and len(self.writes) < most:
            key = self.unstored[0]
            if key not in host and key in cached and not self.save(key, cached[key]):
                return
            self.unstored.popleft()
            if key in host:
                self.send()
                slot = host.lock(key)
                self.writes.append(_Write(call := Call(), key, slot))
                self._store.write(call, key, self._copier.view(slot), self._by_slot.get(slot))

    def touch(self) -> None:
        """Tell the store what was used, behind its writes, or a tail would be the newest."""
        is_due = self._used and not self.unstored and self._touch is None
        if self._store and is_due and self._store.takes_touches:
            keys, self._used = list(self._used), OrderedDict()
            self._last_before_touch = self.writes[-1].call if self.writes else None
            self._store.touch(call := Call(), keys)
            self._touch = call

    def locked(self) -> Iterator[int]:
        yield from self._by_slot
        yield from (write.slot for write in self.writes)
