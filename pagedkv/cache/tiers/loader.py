"""The way up: from the store to host memory, and from there into the pool."""

from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from pagedkv.cache.events import EventLog
from pagedkv.cache.keyed import KeyedPool
from pagedkv.cache.tiers.host import HostSlots
from pagedkv.cache.tiers.protocols import Copier, Ticket
from pagedkv.cache.tiers.saver import Saver
from pagedkv.cache.tiers.store import NUM_READERS, Call, StoreLink

BYTES_AT_A_TIME = 2**30  # queueing more would keep the host from launching the next step
MAX_READS = 4 * NUM_READERS


@dataclass(eq=False)
class Load:
    """A hit on its way into the pool. Each missing key moves down the last four fields."""

    columns: dict[bytes, int]
    blocks: dict[bytes, int]
    """The new block of each missing key."""
    waiters: set[Hashable] = field(default_factory=set)
    has_failed: bool = False
    unread: deque[bytes] = field(default_factory=deque)
    """Those in the store. From here they go to the loader's reads."""
    staged: dict[bytes, int] = field(default_factory=dict)
    """Those in locked slots."""
    copies: deque[tuple[Ticket, dict[bytes, int]]] = field(default_factory=deque)
    arrived: list[bytes] = field(default_factory=list)


@dataclass(eq=False)
class _Read:
    call: Call
    key: bytes
    slot: int
    load: Load | None
    """`None` once nobody waits for it. Its slot stays locked until its thread is done."""


class Loader:
    """A load's blocks become findable only when all of its copies have ended."""

    def __init__(
        self,
        pool: KeyedPool,
        host: HostSlots,
        copier: Copier,
        saver: Saver,
        store: StoreLink | None,
        events: EventLog,
    ) -> None:
        self._pool, self._host, self._copier, self._saver = pool, host, copier, saver
        self._store, self._events = store, events
        self.reads: list[_Read] = []
        self.loads: list[Load] = []
        self.restart()

    def restart(self) -> None:
        """Drop every load, and unlock nothing. No copy may be running."""
        for load in self.loads:
            self._pool.let_go(load)
        for read in self.reads:
            read.load = None
            read.call.cancel()
        self.loads = []
        self.by_key: dict[bytes, Load] = {}
        self.blocks: set[int] = set()

    def start(self, columns: dict[bytes, int]) -> Load | None:
        """Take blocks for these keys, unless too few are free."""
        host, cached = self._host, self._pool.cached
        load = Load(columns, {})
        # Locked first, or the blocks that we evict would be saved over them.
        load.staged = {key: host.lock(key) for key in columns if key in host and key not in cached}
        if (blocks := self._pool.hold(load, columns)) is None:
            self.cut_short(load)
            return None
        load.blocks = blocks
        load.unread.extend(key for key in blocks if key not in load.staged)
        self.loads.append(load)
        self.by_key |= dict.fromkeys(blocks, load)
        self.blocks.update(blocks.values())
        return load

    def cut_short(self, load: Load) -> None:
        """Let `load` end with the copies that have started."""
        for slot in reversed(load.staged.values()):
            self._host.unlock(slot)
        load.staged = {}
        self._stop_reading(load)

    def send(self) -> None:
        """Start the reads and the copies that can start."""
        room = max(1, BYTES_AT_A_TIME // self._copier.block_bytes)
        for load in self.loads:
            self._read(load)
            ready = {}
            for key, slot in load.staged.items():
                if room and not self._saver.is_copying(load.blocks[key], slot):
                    ready[key], room = slot, room - 1
            if ready:
                pairs = [(load.blocks[key], slot) for key, slot in ready.items()]
                load.copies.append((self._copier.load(pairs), ready))
                load.staged = {key: slot for key, slot in load.staged.items() if key not in ready}

    def collect(self) -> list[Load]:
        """Take note of what has ended, and return the loads that have."""
        for read in self.reads.copy():
            self._collect_read(read)
        reading, ended = {read.load for read in self.reads}, []
        for load in self.loads.copy():
            while load.copies and load.copies[0][0].done():
                for key, slot in load.copies.popleft()[1].items():
                    self._host.unlock(slot, is_spare=True)
                    load.arrived.append(key)
            if not (load.unread or load in reading or load.staged or load.copies):
                self._end(load)
                ended.append(load)
        return ended

    def locked(self) -> Iterator[int]:
        yield from (read.slot for read in self.reads)
        for load in self.loads:
            yield from load.staged.values()
            for _, slots in load.copies:
                yield from slots.values()

    def _read(self, load: Load) -> None:
        while self._store and load.unread:
            num_awaited = sum(read.load is not None for read in self.reads)
            if num_awaited >= MAX_READS:
                return
            if (slot := self._host.take()) is None:
                # Copies give their slots back, but calls that were given up on may never.
                hung = {each.slot for each in self.reads if each.load is None}
                hung.update(each.slot for each in self._saver.writes)
                if len(hung) == self._host.num_slots:
                    self._fail(load)
                return
            self.reads.append(read := _Read(Call(), load.unread.popleft(), slot, load))
            self._store.read(read.call, read.key, self._copier.view(slot))

    def _collect_read(self, read: _Read) -> None:
        assert self._store is not None
        load = read.load
        if not read.call.done():
            if load is not None and self._store.gives_up_on(read.call):
                self._fail(load)
            return
        self.reads.remove(read)
        if load is None:
            self._host.unlock(read.slot)
        elif self._store.result(read.call, "read a block"):
            self._host.name(read.slot, read.key)
            load.staged[read.key] = read.slot
        else:
            self._host.unlock(read.slot)
            self._events.record("removed", "store", read.key)
            load.has_failed = True
            load.unread.clear()  # the reads under way go on, since most are of earlier blocks

    def _fail(self, load: Load) -> None:
        load.has_failed = True
        self._stop_reading(load)

    def _stop_reading(self, load: Load) -> None:
        load.unread.clear()
        for read in self.reads:
            if read.load is load:
                read.load = None
                read.call.cancel()

    def _end(self, load: Load) -> None:
        for key in load.arrived:
            self._pool.publish(key, load.blocks[key], load.columns[key])
        self._pool.let_go(load)
        self.loads.remove(load)
        for key, block in load.blocks.items():
            del self.by_key[key]
            self.blocks.remove(block)
