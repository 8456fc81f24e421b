"""What the prefill kernels are compiled for."""

from dataclasses import dataclass

_L2_BYTES = 16 << 20  # of K and V in use at once; a third of the cache


@dataclass(frozen=True)
class Config:
    """Compile-time shapes. None depends on the batch or on its lengths."""

    num_heads: int
    group: int  # query heads that share a KV head
    pack: int  # of which this many share a work item
    head_dim: int  # padded to a power of two, as is the next
    v_head_dim: int
    out_dim: int  # V's true head size
    block_size: int | None  # None where the cache has no block table
    keys: int  # per tile of K or V
    piece: int  # keys that one copy fetches; divides both the tile and the block
    q_stages: int  # tiles of Q in shared memory
    rows: int  # pairs of a query and a head in a work item: 128, or 64 that both consumers take
    consumers: int = 2  # a lone one takes 64 rows and all of V, in little over half the time
    invariant: bool = False  # a query's result depends on no other query, to the bit

    @property
    def row_step(self) -> int:
        """From the first consumer's 64 rows to the second's."""
        return self.rows - 64

    @property
    def columns(self) -> int:
        """Of one consumer's output. Two that take the same rows have half of V each."""
        return self.v_head_dim * self.rows // (64 * self.consumers)

    @property
    def column_step(self) -> int:
        return self.v_head_dim - self.columns

    @property
    def queries(self) -> int:
        """Queries per work item."""
        return self.rows // self.pack

    @property
    def piece_is_page(self) -> bool:
        return self.piece == self.block_size

    @property
    def rescales_lazily(self) -> bool:
        """A narrow output is rescaled in less time than it takes to ask whether it must be."""
        return self.columns > 64

    @property
    def keys_in_l2(self) -> int:
        return _L2_BYTES // (2 * (self.head_dim + self.v_head_dim))

    @property
    def packs(self) -> int:
        return self.num_heads // self.pack
