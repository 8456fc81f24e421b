"""Which block holds which tokens, and the tensors that hold K and V."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from pagedkv.cache.allocator import BlockAllocator
from pagedkv.cache.retention import ChunkedWindow, Full, Recurrent, Retention, SlidingWindow
from pagedkv.cache.sharding import RoundRobinTables
from pagedkv.cache.tables import NO_BLOCK, BlockTableManager, CacheStats, Changes, Extension, Lookup
from pagedkv.errors import OutOfBlocksError

if TYPE_CHECKING:
    from pagedkv.cache.storage import KVCache

__all__ = [
    "NO_BLOCK",
    "BlockAllocator",
    "BlockTableManager",
    "CacheStats",
    "Changes",
    "ChunkedWindow",
    "Extension",
    "Full",
    "KVCache",
    "Lookup",
    "OutOfBlocksError",
    "Recurrent",
    "Retention",
    "RoundRobinTables",
    "SlidingWindow",
]


def _has_torch() -> bool:
    try:
        return find_spec("torch") is not None
    except (ImportError, ValueError):  # an import hook forbids it, or a mock stands in for it
        return False


if not _has_torch():  # so that `import *` gives the rest
    __all__.remove("KVCache")


def __getattr__(name: str) -> Any:
    if name == "KVCache":  # the only name here that needs torch
        from pagedkv.cache.storage import KVCache

        return KVCache
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
