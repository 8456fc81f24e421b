"""What the prefill kernel is compiled for."""

from dataclasses import dataclass

SLAB = 64  # columns of 16-bit values in one 128-byte swizzle, the widest that one TMA copy moves


@dataclass(frozen=True)
class Config:
    """Compile-time shapes. None depends on the batch or on its lengths."""

    num_heads: int
    group: int  # query heads that share a KV head
    pack: int  # of which this many share a tile of queries
    head_dim: int  # padded to a power of two, as is the next
    v_head_dim: int
    out_dim: int  # V's true head size
    block_size: int | None  # None where the cache has no block table
    keys: int  # per tile of K or V
    piece: int  # keys that one copy fetches; divides both the tile and the block
    stages: int  # tiles of K in shared memory, and as many of V
    q_stages: int
    q_in_registers: bool
    consumers: int = 2
    ping_pong: bool = True
    pin: bool = True
    l2_bytes: int = 16 << 20

    @property
    def queries(self) -> int:
        """Queries per work item. Each consumer takes 64 pairs of a query and a head."""
        return 64 * self.consumers // self.pack
