"""The fused exchange's memory and launch."""

import functools
import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagedkv.attention.kernels.exchange import MAX_CHANNELS, Shape, exchange_kernel
from pagedkv.attention.kernels.views import Results
from pagedkv.attention.launch.arguments import view
from pagedkv.attention.sharded.part import Part
from pagedkv.errors import RankLostError
from pagedkv.gpu import runtime

TILE = 1024  # elements that a program moves at a time
ALIGNMENT = 32  # elements: a cache line


class FusedExchange:
    """One rank's end of the exchange. `inboxes` has each rank's, zeroed and mapped here."""

    def __init__(self, shape: Shape, inboxes: Sequence[Tensor], rank: int, timeout: float) -> None:
        self._shape, self._rank, self._timeout = shape, rank, timeout
        self._inboxes = tuple(inboxes)
        self._counters = inboxes[rank].new_zeros(MAX_CHANNELS.value, dtype=torch.int64)

    def merge(self, part: Part, out: Tensor, lse: Tensor | None, backend: str | None) -> None:
        num_tiles = triton.cdiv(part.lse.numel(), self._shape.pairs.value)
        runtime.launch(
            exchange_kernel, (min(num_tiles, MAX_CHANNELS.value),), out.device,
            part.out, part.lse, Results(view(out), None if lse is None else view(lse[..., None])),
            self._inboxes, self._inboxes[self._rank], self._counters,
            self._rank, len(out), math.ceil(1000 * self._timeout),
            S=self._shape, PDL=runtime.hardware(out.device).has_pdl, num_warps=1, num_stages=1,
        )  # fmt: skip

    def check(self) -> None:
        if (lowest := int(self._counters.min())) < 0:
            raise RankLostError(
                f"rank {-1 - lowest} did not deliver its part within {self._timeout:g} s: it has "
                "stopped, is late, or was called with another batch size"
            )


@functools.cache
def shape_for(num_ranks: int, max_batch_size: int, num_heads: int, v_head_dim: int) -> Shape:
    dims, max_pairs = triton.next_power_of_2(v_head_dim), max_batch_size * num_heads
    slot_size = 2 * MAX_CHANNELS.value + max_pairs * (dims + 1)
    fields = (
        num_ranks,
        triton.next_power_of_2(num_ranks),
        num_heads,
        v_head_dim,
        dims,
        max(1, TILE // dims),
        max_pairs,
        slot_size + -slot_size % ALIGNMENT,
    )
    return Shape(*map(tl.constexpr, fields))


def inbox_size(shape: Shape) -> int:
    return 2 * shape.num_ranks.value * shape.slot_size.value
