"""Which block holds which tokens, and the tensors that hold K and V."""

import importlib
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from pagedkv.cache.allocator import BlockAllocator
from pagedkv.cache.retention import ChunkedWindow, Full, Recurrent, Retention, SlidingWindow
from pagedkv.cache.sharding import RoundRobinTables
from pagedkv.cache.tables import NO_BLOCK, BlockTableManager, CacheStats, Changes, Extension, Lookup
from pagedkv.errors import OutOfBlocksError

if TYPE_CHECKING:
    from pagedkv.cache.events import EventLog, KVEvent, block_hashes
    from pagedkv.cache.eviction import EvictionPolicy, FreedBlock, set_eviction_policy
    from pagedkv.cache.pins import Pin, Pins
    from pagedkv.cache.storage import KVCache
    from pagedkv.cache.tiers import FolderStore, KVStore

__all__ = [
    "NO_BLOCK",
    "BlockAllocator",
    "BlockTableManager",
    "CacheStats",
    "Changes",
    "ChunkedWindow",
    "EventLog",
    "EvictionPolicy",
    "Extension",
    "FolderStore",
    "FreedBlock",
    "Full",
    "KVCache",
    "KVEvent",
    "KVStore",
    "Lookup",
    "OutOfBlocksError",
    "Pin",
    "Pins",
    "Recurrent",
    "Retention",
    "RoundRobinTables",
    "SlidingWindow",
    "block_hashes",
    "set_eviction_policy",
]

# Imported on first use. Only `storage` needs torch.
_MODULES = {
    **dict.fromkeys(["EventLog", "KVEvent", "block_hashes"], "events"),
    **dict.fromkeys(["EvictionPolicy", "FreedBlock", "set_eviction_policy"], "eviction"),
    **dict.fromkeys(["FolderStore", "KVStore"], "tiers"),
    **dict.fromkeys(["Pin", "Pins"], "pins"),
    "KVCache": "storage",
}


def _has_torch() -> bool:
    try:
        return find_spec("torch") is not None
    except (ImportError, ValueError):  # an import hook forbids it, or a mock stands in for it
        return False


if not _has_torch():  # so that `import *` gives the rest
    __all__.remove("KVCache")


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
