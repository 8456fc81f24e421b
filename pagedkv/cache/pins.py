"""Prefixes that are kept from eviction."""

import math
import numbers
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Any

from pagedkv.cache.checks import as_share
from pagedkv.cache.keyed import KeyedPool
from pagedkv.cache.prefix import Prefix, Salt, Watcher
from pagedkv.cache.tables import BlockTableManager
from pagedkv.errors import InvalidArgumentError, PinLimitError

DEFAULT_SHARE = 0.5


class Pin:
    """Keeps a prefix in the pool. It lasts whether or not this object does."""

    def __init__(self, pins: "Pins", num_tokens: int, deadline: float) -> None:
        self.num_tokens = num_tokens
        """How many leading tokens it keeps: whole blocks."""
        self._pins = pins
        self._deadline = deadline
        self._end_reason: str | None = None

    def __enter__(self) -> "Pin":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __repr__(self) -> str:
        return f"Pin(num_tokens={self.num_tokens}, end_reason={self.end_reason!r})"

    @property
    def active(self) -> bool:
        return self.end_reason is None

    @property
    def end_reason(self) -> str | None:
        """`None` while it lasts, and then "released", "expired", "displaced" or "cleared"."""
        if self._end_reason is None and self._pins.clock() >= self._deadline:
            return "expired"
        return self._end_reason

    def release(self) -> None:
        """Let the prefix be evicted like any other. Does nothing if the pin has ended."""
        if self.active:
            self._end_reason = "released"
            self._pins._has_released = True
            self._pins.on_release()


class Pins(Watcher):
    """The pins on one pool. Together they hold at most `share` of it, a common block once."""

    def __init__(
        self,
        tables: BlockTableManager,
        *,
        share: float = DEFAULT_SHARE,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.max_blocks = int(as_share("share", share) * tables.num_blocks)
        self.clock = clock
        self.on_release: Callable[[], object] = self.sweep
        """An owner whose pins are released by other threads has its own thread `sweep`."""
        self._has_released = False
        self._next_expiry = math.inf
        self._pool = KeyedPool(tables)
        self._keys: dict[Pin, Collection[bytes]] = {}  # the oldest first
        self._counts: Counter[bytes] = Counter()
        self._pool.watch(self)

    @property
    def num_blocks(self) -> int:
        return len(self._counts)

    def pin(
        self, token_ids: Iterable[int] | Prefix, *, salt: Salt = None, ttl: float | None = None
    ) -> Pin:
        """Pin as many whole blocks of `token_ids` as are cached, for `ttl` seconds if given."""
        seconds, pool = checked_ttl(ttl), self._pool
        prefix = pool.prefix(token_ids, salt)
        counts = [count for count in pool.whole_lengths(prefix) if pool.has(prefix, count)]
        counts = counts or [pool.longest_hit(prefix)]
        keys = self._checked_keys(prefix, counts)
        pin = Pin(self, counts[-1] * prefix.block_size, self.clock() + seconds)
        self._keys[pin] = keys
        pool.hold(pin, keys)
        self._counts.update(keys)
        self._next_expiry = min(self._next_expiry, pin._deadline)
        return pin

    def check_room(self, prefix: Prefix) -> None:
        """Raise what `pin` would raise if all of `prefix` were cached."""
        self._checked_keys(prefix, self._pool.whole_lengths(prefix))

    def seconds_until_due(self) -> float:
        """Until `sweep` has something to do."""
        if not self._keys:
            return math.inf
        return 0 if self._has_released else max(0, self._next_expiry - self.clock())

    def expire(self) -> None:
        """`sweep`, if it is due."""
        if not self.seconds_until_due():
            self.sweep()

    def sweep(self) -> None:
        """Give back the blocks of all pins that have ended."""
        self._has_released = False
        for pin in [pin for pin in self._keys if not pin.active]:
            self._pool.let_go(pin)
            for key in self._keys.pop(pin):
                self._counts[key] -= 1
                if not self._counts[key]:
                    del self._counts[key]
        self._next_expiry = min((pin._deadline for pin in self._keys), default=math.inf)

    def give_way(self) -> Pin | None:
        """End the newest pin that keeps a block from a request which cannot run without it."""
        ref_count, cached = self._pool.tables._allocator.ref_count, self._pool.cached
        for pin, keys in reversed(self._keys.items()):
            if any(ref_count(cached[key]) <= self._counts[key] for key in keys):
                pin._end_reason = pin.end_reason or "displaced"
                self.sweep()
                return pin
        return None

    def cleared(self) -> None:
        for pin in self._keys:
            pin._end_reason = pin.end_reason or "cleared"
            self._pool.let_go(pin)
        self._keys, self._counts, self._next_expiry = {}, Counter(), math.inf

    def _checked_keys(self, prefix: Prefix, counts: list[int]) -> list[bytes]:
        self.sweep()
        keys = {key: None for count in counts for key in self._pool.groups.keys_for(prefix, count)}
        num_new = sum(key not in self._counts for key in keys)
        if self.num_blocks + num_new > self.max_blocks:
            raise PinLimitError(
                f"the pin needs {num_new:,} more blocks, but pins hold {self.num_blocks:,} and may "
                f"hold {self.max_blocks:,} of the pool's {self._pool.tables.num_blocks:,}"
            )
        return list(keys)


def checked_ttl(ttl: Any) -> float:
    if ttl is None:
        return math.inf
    if isinstance(ttl, bool) or not isinstance(ttl, numbers.Real) or not float(ttl) > 0:
        raise InvalidArgumentError(f"ttl must be a positive number of seconds, not {ttl!r}")
    return float(ttl)
