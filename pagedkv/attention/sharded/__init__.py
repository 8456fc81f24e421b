"""Decode over a cache of which each rank of a process group holds a part."""

from pagedkv.attention.sharded.decoder import ShardedDecoder
from pagedkv.attention.sharded.errors import RankLostError

__all__ = ["RankLostError", "ShardedDecoder"]
