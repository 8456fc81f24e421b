"""The tiers that an engine's options ask for."""

import os

from pagedkv.cache import BlockTableManager, host_memory
from pagedkv.cache.events import EventLog
from pagedkv.cache.tiers import FolderStore, StoreLink, Tiers
from pagedkv.cache.tiers.folder import DEFAULT_MAX_BYTES
from pagedkv.cache.tiers.store import HEADER_BYTES
from pagedkv.engine.kv.copier import TorchCopier
from pagedkv.engine.options import EngineOptions
from pagedkv.engine.runner import Runner
from pagedkv.errors import InvalidArgumentError

GIB = 2**30
PASSAGE_BYTES = GIB  # of host memory, for a store that is given none
MAX_SLOTS = 2**24


def open_tiers(
    options: EngineOptions, runner: Runner, tables: BlockTableManager, events: EventLog
) -> tuple[Tiers, TorchCopier]:
    block_bytes, store = runner.layout.block_bytes, options.kv_store
    if isinstance(store, str | os.PathLike):
        size = options.kv_store_size
        max_bytes = DEFAULT_MAX_BYTES if size is None else int(size * GIB)
        _check_holds_a_block("kv_store_size", max_bytes, block_bytes + HEADER_BYTES)
        store = FolderStore(store, max_bytes=max_bytes)
    link = None if store is None else StoreLink(store, namespace=None)

    if options.kv_offloading_size:
        num_bytes = int(options.kv_offloading_size * GIB)
        _check_holds_a_block("kv_offloading_size", num_bytes, block_bytes)
        num_slots = min(num_bytes // block_bytes, MAX_SLOTS)
    else:
        num_slots = max(2, min(PASSAGE_BYTES // block_bytes, tables.num_blocks))
    if num_slots * block_bytes > (free := host_memory.free_bytes()):
        raise InvalidArgumentError(
            f"kv_offloading_size is {num_slots * block_bytes / GIB:,.2f} GiB, but only "
            f"{free / GIB:,.2f} are free on this machine or within its container's limit"
        )
    copier = TorchCopier(num_slots, block_bytes, runner.blocks.stores[0].device)
    return Tiers(tables, copier, store=link, events=events), copier


def close_tiers(tiers: Tiers, copier: TorchCopier) -> None:
    """It also runs for an engine that is dropped, and when the interpreter exits."""
    try:
        tiers.flush()
    finally:
        tiers.cleared()
        if tiers.store is not None:
            tiers.store.close()
        copier.close()


def _check_holds_a_block(option: str, num_bytes: int, block_bytes: int) -> None:
    if num_bytes < block_bytes:
        raise InvalidArgumentError(
            f"{option} comes to {num_bytes:,} bytes, but one block takes {block_bytes:,}"
        )
