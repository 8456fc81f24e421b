"""Shapes of attention calls to measure, and how much work each one is."""

import itertools
from dataclasses import dataclass

import torch

MAX_NAMED_GROUPS = 3  # a more ragged batch is named by its range of lengths


@dataclass(frozen=True)
class Case:
    """One call, without its data."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    seq_lens: tuple[int, ...]
    query_lens: tuple[int, ...] | None = None  # None for decode
    v_head_dim: int | None = None  # None if it equals head_dim
    block_size: int | None = 16  # None for dense tensors
    causal: bool = True
    v_in_k: bool = False  # V is the front of K, as in MLA
    num_shared: int = 0  # leading keys, in whole blocks, that all rows have in common
    dtype: torch.dtype = torch.bfloat16
    kv_dtype: torch.dtype | None = None  # None if it equals dtype

    @property
    def batch_size(self) -> int:
        return len(self.seq_lens)

    @property
    def value_dim(self) -> int:
        return self.v_head_dim or self.head_dim

    @property
    def cache_dtype(self) -> torch.dtype:
        return self.kv_dtype or self.dtype

    @property
    def rows(self) -> list[tuple[int, int]]:
        """Each row's numbers of queries and of keys."""
        return list(zip(self.query_lens or (1,) * self.batch_size, self.seq_lens, strict=True))

    @property
    def num_bytes(self) -> int:
        """The bytes of K and V that any kernel must read: what is shared counts once."""
        num_keys = sum(self.seq_lens) - (self.batch_size - 1) * self.num_shared
        width = self.head_dim + (0 if self.v_in_k else self.value_dim)
        return num_keys * self.num_kv_heads * width * self.cache_dtype.itemsize

    @property
    def num_flops(self) -> int:
        """A multiplication and an addition for each term of QK and PV that is not masked."""
        num_pairs = sum(
            queries * keys - (queries * (queries - 1) // 2 if self.causal else 0)
            for queries, keys in self.rows
        )
        return 2 * self.num_heads * num_pairs * (self.head_dim + self.value_dim)

    @property
    def name(self) -> str:
        """As in "32/8/128, 1 x 2048 of 16384, page 128": heads, rows, and whatever is unusual."""
        sizes = [self.num_heads, self.num_kv_heads, self.head_dim, self.v_head_dim]
        notes = {
            f"page {self.block_size}": self.block_size not in (16, None),
            "not causal": not self.causal,
            "V in K": self.v_in_k,
            f"{self.num_shared} shared": self.num_shared > 0,
            "fp8": self.cache_dtype.itemsize == 1,
        }
        heads = "/".join(str(size) for size in sizes if size)
        return ", ".join([heads, self._name_rows(), *(note for note in notes if notes[note])])

    def _name_rows(self) -> str:
        groups = [(len(list(equal)), *row) for row, equal in itertools.groupby(self.rows)]
        if len(groups) > MAX_NAMED_GROUPS:
            return f"{self.batch_size} x {min(self.seq_lens)}..{max(self.seq_lens)}"
        return " + ".join(
            f"{count} x {keys}"
            if self.query_lens is None or queries == keys
            else f"{count} x {queries} of {keys}"
            for count, queries, keys in groups
        )
