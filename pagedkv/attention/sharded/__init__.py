"""Decode over a cache of which each rank of a process group holds a part."""

from pagedkv.attention.sharded.decoder import ShardedDecoder

__all__ = ["ShardedDecoder"]
