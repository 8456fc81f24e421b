"""K and V that outlive their request: pins, tiers, events, and files."""

from pagedkv.engine.kv.jobs import Job
from pagedkv.engine.kv.keeper import CacheKeeper

__all__ = ["CacheKeeper", "Job"]
