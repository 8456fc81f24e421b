"""When blocks go down, and for whom they come back."""

import contextlib
import time
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass

from pagedkv.cache.checks import ensure
from pagedkv.cache.events import EventLog
from pagedkv.cache.keyed import KeyedPool
from pagedkv.cache.prefix import Prefix, Watcher
from pagedkv.cache.tables import BlockTableManager
from pagedkv.cache.tiers.host import HostSlots
from pagedkv.cache.tiers.loader import Load, Loader
from pagedkv.cache.tiers.protocols import Copier
from pagedkv.cache.tiers.saver import Saver
from pagedkv.cache.tiers.store import Call, StoreLink

MAX_BLOCKS_AHEAD = 512
BYTES_AHEAD_AT_A_TIME = 2**28  # a save that a step has to wait for queues behind these
MAX_LOADS = 3  # for one admission. A sequence whose blocks keep being evicted then computes them.
POLL_SECONDS = 1e-4


@dataclass(slots=True)
class _Visit:
    """What is known of a waiter, from its first `begin` until it leaves."""

    stored: Collection[bytes] | None = None
    """Its keys in the store, once that has been asked."""
    load: Load | None = None
    num_loads: int = 0
    reach: tuple[int, int, int] | None = None
    """Its hit in tokens: in the pool alone, with the host, and with the store too."""


class Tiers(Watcher):
    """The scheduler's `Supplier`. It is driven like this, and commits only steps that have ended::

        tiers.advance()    step = scheduler.schedule()    tiers.protect()    launch(step)

    A block goes to the host when it nears eviction, so that a step seldom waits for the copy, and a
    pool that is large enough causes none. With a store it goes down as soon as it is computed.
    """

    def __init__(
        self,
        tables: BlockTableManager,
        copier: Copier,
        *,
        store: StoreLink | None = None,
        events: EventLog | None = None,
    ) -> None:
        self.store = store
        self._pool, self._copier = KeyedPool(tables), copier
        self._events = events = events or EventLog(tables)
        self.host = host = HostSlots(copier.num_slots, events)
        self._saver = Saver(self._pool, host, copier, store, events)
        self._loader = Loader(self._pool, host, copier, self._saver, store, events)
        self._num_ahead = min(MAX_BLOCKS_AHEAD, copier.num_slots // 4, tables.num_blocks // 4)
        self._looked_ahead_at: object = None
        self._keeps_host = False
        self._visits: dict[Hashable, _Visit] = {}
        self._questions: dict[Hashable, Call] = {}
        self._ready: list[Hashable] = []
        self._left: dict[Hashable, _Visit] = {}
        events.contents["host"] = lambda: host.slots
        self._pool.watch(self)

    @property
    def is_busy(self) -> bool:
        return bool(self._loader.loads or self._questions or self._ready)

    @property
    def has_work(self) -> bool:
        """Whether `advance` should be called again, even if no request is left."""
        return bool(self._loader.loads) or self._saver.is_busy

    def begin(self, waiter: Hashable, prefix: Prefix, *, is_new: bool) -> bool:
        pool, visit = self._pool, self._visits.setdefault(waiter, _Visit())
        in_host = pool.longest_hit(prefix, self.host.slots)
        # Reading a store can be slower than computing, and a preempted sequence is in mid-answer.
        if visit.stored is None and is_new and in_host < prefix.num_findable:
            visit.stored = ()
            if (call := self._ask(prefix)) is not None:
                self._questions[waiter] = call
                return True
        in_all = pool.longest_hit(prefix, self.host.slots, visit.stored or ())
        columns = pool.groups.keys_for(prefix, in_all)
        missing = [key for key in columns if key not in pool.cached]
        if not missing or visit.num_loads == MAX_LOADS:
            return False
        load = next(filter(None, map(self._loader.by_key.get, missing)), None)
        if load is None:
            size, in_pool = prefix.block_size, pool.longest_hit(prefix)
            if (load := self._loader.start(columns)) is None:
                return False
            visit.num_loads += 1
            if visit.reach is None or in_pool * size < visit.reach[0]:
                visit.reach = in_pool * size, in_host * size, in_all * size
        visit.load = load
        load.waiters.add(waiter)
        return True

    def take_ready(self) -> list[Hashable]:
        ready, self._ready, self._left = self._ready, [], {}
        return ready

    def leave(self, waiter: Hashable) -> None:
        if (visit := self._visits.pop(waiter, None)) is None:
            return
        self._left[waiter] = visit
        if (call := self._questions.pop(waiter, None)) is not None:
            call.cancel()
        if visit.load is not None:
            visit.load.waiters.remove(waiter)
            if not visit.load.waiters:
                self._loader.cut_short(visit.load)

    def credit(self, waiter: Hashable, num_cached: int) -> tuple[int, int]:
        """Of a hit that was just admitted: what `waiter` fetched from the host and the store."""
        visit = self._left.get(waiter) or self._visits.get(waiter)
        if visit is None or visit.reach is None:
            return 0, 0
        in_pool, in_host, in_all = (min(length, num_cached) for length in visit.reach)
        return in_host - in_pool, in_all - in_host

    def count(self, prefix: Prefix) -> int:
        """The hit in tokens over all tiers. It only reads, so any thread may call it."""
        stored = None
        if self.store is not None and (call := self._ask(prefix)) is not None:
            while not call.done() and not self.store.gives_up_on(call):
                time.sleep(POLL_SECONDS)
            stored = self.store.result(call, "look a block up") if call.done() else None
        return prefix.block_size * self._pool.longest_hit(prefix, self.host.slots, stored or ())

    def protect(self) -> None:
        """Call this between taking blocks and writing them."""
        self._saver.protect(self._loader.blocks)

    def advance(self) -> None:
        """Take note of what has ended, and start what can. Every scheduled step is launched."""
        self._saver.send()
        self._saver.collect()
        self._collect_answers()
        self._loader.send()
        for load in self._loader.collect():
            for waiter in load.waiters:
                visit = self._visits[waiter]
                visit.load = None
                if load.has_failed:
                    visit.stored = ()
            self._ready += load.waiters
        self._saver.write()
        self._saver.touch()
        self._save_ahead()

    def wait(self, seconds: float) -> None:
        """With no step to run: advance until a waiter is ready, for at most so long."""
        end = time.monotonic() + seconds
        while self.is_busy and not self._ready and time.monotonic() < end:
            time.sleep(POLL_SECONDS)
            self.advance()

    def flush(self) -> None:
        """Wait until the store has all that is due to it, or has stopped answering."""
        saver, store = self._saver, self.store
        self.advance()
        while store is not None and (call := saver.next_call) and not store.gives_up_on(call):
            time.sleep(POLL_SECONDS)
            self.advance()

    @contextlib.contextmanager
    def keeping_host(self) -> Iterator[None]:
        """Save what fits of the pool, which may then be cleared while the host keeps its keys."""
        for load in self._loader.loads:
            self._loader.cut_short(load)
        self._copier.wait()
        self.advance()
        pool = self._pool
        free = dict(pool.next_evicted(pool.tables.num_blocks))
        held = [key for key in pool.cached if key not in free]
        for key in *free, *reversed(held):  # the last are kept longest
            self._saver.save(key, pool.cached[key])
        self._saver.send()
        self._copier.wait()
        self._saver.collect()
        try:
            self._keeps_host = True
            yield
        finally:
            self._keeps_host = False

    def named(self, block: int, key: bytes, column: int, is_first: bool) -> None:
        if self.store is not None and is_first and block not in self._loader.blocks:
            self._saver.unstored.append(key)

    def forgotten(self, block: int, key: bytes, is_last: bool) -> None:
        if is_last:
            self._saver.save(key, block)
        self._saver.expose(block)

    def ended(self, prefix: Prefix) -> None:
        """The tail first, so that it leaves the store first: it is of no use without the head."""
        if self.store is None or not self.store.takes_touches:
            return
        groups, cached = self._pool.groups, self._pool.cached
        for key in reversed(prefix.keys(len(prefix.tokens) // prefix.block_size)):
            has_snapshot = groups.snapshot_tags and key + groups.snapshot_tags[0] in cached
            tags = groups.snapshot_tags + groups.table_tags if has_snapshot else groups.table_tags
            self._saver.note_use(key + tag for tag in tags)

    def cleared(self) -> None:
        """Start over, even after an interrupted call. The store keeps what it has."""
        self._copier.wait()
        self._ready += self._visits
        self._visits, self._questions = {}, {}
        self._loader.restart()
        self._saver.restart()
        self._looked_ahead_at = None
        if not self._keeps_host:
            for write in self._saver.writes:
                write.call.cancel()
            self.host.clear([*self._saver.locked(), *self._loader.locked()])
            self._events.record("cleared", "host")

    def check(self) -> None:
        """Raise `InvariantError` if anything is inconsistent."""
        self.host.check([*self._saver.locked(), *self._loader.locked()])
        for waiter, visit in self._visits.items():
            is_live = visit.load in self._loader.loads and waiter in visit.load.waiters
            ensure(visit.load is None or is_live, "a sequence waits for a load that has ended")

    def _ask(self, prefix: Prefix) -> Call | None:
        """Have a thread find the keys in the store that would make this hit longer."""
        if self.store is None or self.store.is_resting:
            return None
        prefix.keys(prefix.num_findable)  # so that the thread only reads it
        call, pool, slots = Call(), self._pool, self.host.slots
        self.store.ask(call, lambda found: pool.longest_hit(prefix, slots, found))
        return call

    def _collect_answers(self) -> None:
        for waiter, call in list(self._questions.items()):
            assert self.store is not None
            if call.done():
                self._visits[waiter].stored = self.store.result(call, "look a block up") or ()
            elif not self.store.gives_up_on(call):
                continue
            del self._questions[waiter]
            self._ready.append(waiter)

    def _save_ahead(self) -> None:
        tables = self._pool.tables
        state = tables.num_free_blocks, tables._num_evictions
        if state == self._looked_ahead_at:
            return
        room = max(1, BYTES_AHEAD_AT_A_TIME // self._copier.block_bytes)
        for key, block in self._pool.next_evicted(self._num_ahead):
            room -= self._saver.save(key, block)
            if not room:
                break
        else:
            self._looked_ahead_at = state
        self._saver.send()
