"""The way to a `KVStore`: names, checksums, threads, and what happens when it fails."""

import hashlib
import math
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from pagedkv.cache.tiers.folder import FolderStore
from pagedkv.cache.tiers.protocols import KVStore, Ticket
from pagedkv.cache.tiers.threads import Threads
from pagedkv.errors import InvalidArgumentError

MAGIC = b"pagedkv block 1\n"
HEADER_BYTES = len(MAGIC) + hashlib.sha256().digest_size
NUM_READERS = 4
TIMEOUT_SECONDS = 10.0
REST_SECONDS = 30.0  # after a timeout, so that not every request waits that long
SECONDS_BETWEEN_WARNINGS = 60.0

Run = Callable[[Callable[[], None]], None]


class Call(Future[Any]):
    """Work for another thread, and when it last showed life."""

    heard = math.inf


class Found:
    """The keys that a store has, each asked for at most once."""

    def __init__(self, has: Callable[[bytes], bool]) -> None:
        self._has = has
        self._answers: dict[bytes, bool] = {}

    def __contains__(self, key: Any) -> bool:
        if key not in self._answers:
            self._answers[key] = self._has(key)
        return self._answers[key]

    def keys(self) -> set[bytes]:
        return {key for key, is_there in self._answers.items() if is_there}


class StoreLink:
    """A block's name covers its key and the `namespace`, and its checksum covers its name.

    So a block that is damaged, or is not the one that was asked for, is never believed.
    """

    def __init__(
        self,
        store: KVStore,
        *,
        namespace: bytes | None = b"",
        run: tuple[Run, Run] | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`run` starts reads and writes. They have their own threads, so that no read queues."""
        missing = [name for name in ("__contains__", "get", "put") if not hasattr(store, name)]
        if missing:
            raise InvalidArgumentError(
                "kv_store must be a folder or follow the KVStore protocol, but this "
                f"{type(store).__name__} has no {', '.join(missing)}"
            )
        self.namespace = namespace
        """Stands for all that decides a block's bytes, but for its tokens and its salt.

        While it is `None`, nothing may be cached that could be written, and nothing is found.
        """
        self.num_errors = 0
        self._store, self._clock = store, clock
        self._run_read, self._run_write = run or (Threads(NUM_READERS), Threads(1))
        self._rests_until = -math.inf
        self._warned: dict[str, float] = {}

    @property
    def is_resting(self) -> bool:
        return self._clock() < self._rests_until

    def ask(self, call: Call, search: Callable[[Found], object]) -> None:
        """The result is the keys that `search` looked for and that are there."""
        namespace = self.namespace

        def has(key: bytes) -> bool:
            self.hear(call)
            return namespace is not None and _name(namespace, key) in self._store

        def ask() -> set[bytes]:
            search(found := Found(has))
            return found.keys()

        self._start(self._run_read, call, ask)

    def read(self, call: Call, key: bytes, into: memoryview) -> None:
        """The result says whether the store still had the block."""
        name = _name(self.namespace, key)

        def read() -> bool:
            if (data := self._store.get(name)) is None:
                return False
            header, payload = memoryview(data)[:HEADER_BYTES], memoryview(data)[HEADER_BYTES:]
            if len(payload) != len(into) or header != _header(name, payload):
                raise ValueError(f"the block {name} is damaged, or is another block")
            into[:] = payload
            return True

        self._start(self._run_read, call, read)

    def write(self, call: Call, key: bytes, payload: memoryview, after: Ticket | None) -> None:
        name = _name(self.namespace, key)

        def write() -> bool:
            if after is not None:
                after.wait()
            self._store.put(name, b"".join([_header(name, payload), payload]))
            return True

        self._start(self._run_write, call, write)

    @property
    def takes_touches(self) -> bool:
        return isinstance(self._store, FolderStore) and self.namespace is not None

    def touch(self, call: Call, keys: list[bytes]) -> None:
        """After the writes so far, have a folder keep these longest, and the last of them most."""
        store, namespace = self._store, self.namespace
        assert isinstance(store, FolderStore)

        def names() -> Iterator[str]:
            for key in keys:
                self.hear(call)
                yield _name(namespace, key)

        self._start(self._run_write, call, lambda: store.touch(names()))

    def result(self, call: Call, what: str) -> Any:
        """Of a call that is done. For one that failed it is `None`, with a warning."""
        if call.cancelled():
            return None
        if (error := call.exception()) is not None:
            self._complain(what, f"{type(error).__name__}: {error}")
            return None
        return call.result()

    def hear(self, call: Call) -> None:
        call.heard = self._clock()

    def gives_up_on(self, call: Call) -> bool:
        """Whether `call` has been silent for too long. It may still end at any time."""
        if call.done() or self._clock() - call.heard < TIMEOUT_SECONDS:
            return False
        call.cancel()
        self._rests_until = self._clock() + REST_SECONDS
        self._complain("answer", f"a call has taken over {TIMEOUT_SECONDS:g} seconds")
        return True

    def close(self) -> None:
        """Let the threads end. The store is asked nothing more."""
        self._rests_until = math.inf
        for run in self._run_read, self._run_write:
            if isinstance(run, Threads):
                run.close()

    def _start(self, run: Run, call: Call, work: Callable[[], Any]) -> None:
        def guarded() -> None:
            if call.set_running_or_notify_cancel():
                self.hear(call)
                try:
                    call.set_result(work())
                except BaseException as error:  # a user's store may raise anything
                    call.set_exception(error)

        self.hear(call)
        run(guarded)

    def _complain(self, what: str, cause: str) -> None:
        self.num_errors += 1
        if self._clock() - self._warned.get(what, -math.inf) >= SECONDS_BETWEEN_WARNINGS:
            self._warned[what] = self._clock()
            message = f"kv_store could not {what}, so requests compute what it lacks: {cause}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)


def _name(namespace: bytes | None, key: bytes) -> str:
    assert namespace is not None
    return hashlib.sha256(MAGIC + namespace + key).hexdigest()


def _header(name: str, payload: memoryview) -> bytes:
    checksum = hashlib.sha256(name.encode())
    checksum.update(payload)
    return MAGIC + checksum.digest()
