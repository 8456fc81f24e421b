"""Host memory under the pool, and a store under that. The bookkeeping needs no torch."""

from pagedkv.cache.tiers.folder import FolderStore
from pagedkv.cache.tiers.protocols import Copier, KVStore, Ticket
from pagedkv.cache.tiers.store import StoreLink
from pagedkv.cache.tiers.tiers import Tiers

__all__ = ["Copier", "FolderStore", "KVStore", "StoreLink", "Ticket", "Tiers"]
