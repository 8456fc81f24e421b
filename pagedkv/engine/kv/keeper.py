"""All that the engine does with its cache besides running requests."""

import contextlib
import logging
import math
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from pagedkv.cache import BlockTableManager
from pagedkv.cache.events import EventLog
from pagedkv.cache.keyed import KeyedPool
from pagedkv.cache.pins import Pin, Pins, checked_ttl
from pagedkv.cache.prefix import Prefix
from pagedkv.engine.kv.jobs import Job
from pagedkv.engine.model import LoadedModel
from pagedkv.engine.options import EngineOptions
from pagedkv.engine.prompts import Prompt
from pagedkv.engine.runner import Runner
from pagedkv.errors import InvalidArgumentError, KVFileError, OutOfBlocksError
from pagedkv.scheduler import Admission, Scheduler, Step

if TYPE_CHECKING:
    from pagedkv.cache.tiers import Tiers
    from pagedkv.engine.kv.copier import TorchCopier
    from pagedkv.engine.kv.files import SavedKV
    from pagedkv.engine.kv.identity import Identity
    from pagedkv.engine.kv.transfer import Arrival

logger = logging.getLogger(__name__)

WAIT_SECONDS = 0.005  # for blocks, with no step to run. Then `step` returns, and others get a turn.


class CacheKeeper:
    """The tiers, the policies and the files are imported only by an engine that uses them."""

    def __init__(
        self,
        loaded: LoadedModel,
        options: EngineOptions,
        runner: Runner,
        tables: BlockTableManager,
        *,
        is_own: bool,
    ) -> None:
        """Unless the model `is_own`, its user may change it whenever the cache is empty."""
        self._is_own = is_own
        self._loaded: LoadedModel | None = loaded
        self._options, self._layout, self._pool = options, runner.layout, KeyedPool(tables)
        self._identity: Identity | None = None
        self._num_host_cached = self._num_store_cached = 0
        self.scheduler_options: dict[str, Any] = {}
        if options.admission_policy is not None or options.eviction_policy is not None:
            from pagedkv.engine.kv.policies import install_policies

            self.scheduler_options |= install_policies(options, tables)
        self.events = EventLog(tables)
        self.pins = Pins(tables, share=options.max_pinned_share)
        self._tiers: Tiers | None = None
        self._copier: TorchCopier | None = None
        if options.has_tiers:
            from pagedkv.engine.kv.offloading import close_tiers, open_tiers

            self._tiers, self._copier = open_tiers(options, runner, tables, self.events)
            self.scheduler_options["supplier"] = self._tiers
            self._close_tiers = weakref.finalize(self, close_tiers, self._tiers, self._copier)
            self.attach(runner)
            self.name_store()
            if not is_own:
                self._identity = None  # it is taken again before the first step

    def schedule(self, scheduler: Scheduler) -> Step | None:
        """The next step, which must be launched before anything else is called here."""
        self.name_store()
        self.tidy()
        try:
            step = scheduler.schedule()
        except OutOfBlocksError:
            if (pin := self.pins.give_way()) is None:
                raise
            logger.warning(
                "a pin of %d tokens gave way to a request that needs its room", pin.num_tokens
            )
            step = None
        self.protect()
        return step

    def protect(self) -> None:
        """Call this between taking blocks and writing them."""
        if self._tiers is not None:
            self._tiers.protect()

    def tidy(self) -> None:
        self.pins.expire()
        if self._tiers is not None:
            self._tiers.advance()

    def seconds_until_due(self) -> float:
        """Until `tidy` has something to do."""
        if self._loaded is None:
            return math.inf
        return 0 if self._tiers and self._tiers.has_work else self.pins.seconds_until_due()

    def wait(self) -> None:
        if self._tiers is not None:
            self._tiers.wait(WAIT_SECONDS)

    def credit(self, admission: Admission, num_samples: int) -> tuple[int, int]:
        """Count the tokens of a request's first hit that came from the host and from the store."""
        if self._tiers is None:
            return 0, 0
        waiters = ((admission.request_id, sample) for sample in range(num_samples))
        credits = (self._tiers.credit(each, admission.num_cached_tokens) for each in waiters)
        from_host, from_store = max(credits, key=sum)  # any sample may be the one that fetched it
        self._num_host_cached += from_host
        self._num_store_cached += from_store
        return from_host, from_store

    def stats(self) -> dict[str, int]:
        tiers, num_tables = self._tiers, self._pool.tables.num_tables
        return {
            "num_pinned_blocks": -(-self.pins.num_blocks // num_tables),
            "num_host_blocks": tiers.host.num_slots // num_tables if tiers else 0,
            "num_used_host_blocks": len(tiers.host.slots) // num_tables if tiers else 0,
            "num_host_cached_tokens": self._num_host_cached,
            "num_store_cached_tokens": self._num_store_cached,
            "num_store_errors": tiers.store.num_errors if tiers and tiers.store else 0,
        }

    def count(self, prompt: Prompt) -> int:
        prefix = self._pool.prefix(prompt.token_ids, prompt.salt)
        if self._tiers is not None:
            return self._tiers.count(prefix)
        return prefix.block_size * self._pool.longest_hit(prefix)

    def pin_job(self, prompt: Prompt, ttl: float | None) -> Job[Pin]:
        self._check_caching("pin")
        checked_ttl(ttl)
        pins = self.pins
        return Job(self._pool, prompt, lambda prefix: pins.pin(prefix, ttl=ttl), pins.check_room)

    def export_job(self, prompt: Prompt, find_runner: Callable[[], Runner]) -> "Job[SavedKV]":
        from pagedkv.engine.kv.transfer import read_pool

        def export(prefix: Prefix) -> "SavedKV":
            try:
                return read_pool(find_runner(), self._pool, prefix, self._identify())
            except RuntimeError as error:  # such as too little memory, which need harm no step
                raise KVFileError(f"cannot read the prompt's K and V: {error}") from error

        self._check_caching("export_kv")
        return Job(self._pool, prompt, export)

    def check_import(self, saved: "SavedKV", runner: Runner) -> "Arrival":
        from pagedkv.engine.kv.transfer import Arrival

        self._check_caching("import_kv")
        saved.check_origin(self._identify())
        return Arrival(runner, self._pool, saved)

    def flush(self) -> None:
        if self._tiers is not None and self._loaded is not None:
            self._tiers.flush()

    def suspect_weights(self) -> None:
        """The cache is being emptied, as it is around a change to a model object."""
        if not self._is_own:
            self.forget_weights()

    def forget_weights(self) -> None:
        """The store is left alone until their digest is known again."""
        self._identity = None
        if self._tiers is not None and self._tiers.store is not None:
            self._tiers.store.namespace = None

    def name_store(self) -> None:
        if self._identity is None and self._options.kv_store is not None:
            self._identify()

    def keeping_host(self) -> contextlib.AbstractContextManager[None]:
        """Around emptying the pool. The host keeps its blocks, unless they may become stale."""
        self.flush()
        if self._tiers is None or not self._is_own:
            return contextlib.nullcontext()
        return self._tiers.keeping_host()

    def attach(self, runner: Runner) -> None:
        if self._copier is not None:
            self._copier.attach(runner.blocks.stores, runner.stream)

    def detach(self) -> None:
        if self._copier is not None:
            self._copier.detach()

    def close(self) -> None:
        """Finish the store's writes, and give back the host's memory."""
        self._loaded = None
        self.pins.cleared()
        if self._tiers is not None:
            self._close_tiers()

    def _identify(self) -> "Identity":
        from pagedkv.engine.kv.identity import identify, namespace

        if self._identity is None:
            assert self._loaded is not None
            identity = identify(self._loaded, self._options, self._layout)
            if self._tiers is not None and self._tiers.store is not None:
                self._tiers.store.namespace = namespace(identity, self._layout)
            self._identity = identity
        return self._identity

    def _check_caching(self, call: str) -> None:
        if not self._options.enable_prefix_caching:
            raise InvalidArgumentError(f"{call} needs enable_prefix_caching=True")
