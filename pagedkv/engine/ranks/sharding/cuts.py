"""One rank's range along an axis of a weight."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pagedkv.errors import InvalidArgumentError

# The products for few tokens take whole tiles of 64 columns. A narrow share would waste too much.
WIDE_UNIT, NARROW_UNIT = 64, 16
WIDE_SHARE = 512


class Cut(NamedTuple):
    """It may reach past the end of the axis, or lie wholly beyond it."""

    axis: int
    start: int
    size: int

    def shape(self, whole: Any) -> list[int]:
        return [self.size if axis == self.axis else size for axis, size in enumerate(whole)]

    def of(self, whole: Tensor) -> Tensor:
        """A view, unless it needs padding."""
        values = whole[(*[slice(None)] * self.axis, slice(self.start, self.start + self.size))]
        if values.shape[self.axis] == self.size:
            return values
        out = torch.zeros(self.shape(whole.shape), dtype=whole.dtype, device=whole.device)
        out.narrow(self.axis, 0, values.shape[self.axis]).copy_(values)
        return out


def share_of(width: int, num_ranks: int, unit: int | None = None) -> int:
    """What each rank gets of a width that can be cut anywhere."""
    unit = unit or (WIDE_UNIT if width >= WIDE_SHARE * num_ranks else NARROW_UNIT)
    return -(-width // (num_ranks * unit)) * unit


def kv_heads_of(num_heads: int, num_kv_heads: int, rank: int, num_ranks: int) -> range:
    """Those that the rank's queries read. With more ranks than KV heads, several have the same."""

    def suits(count: int) -> bool:
        return num_heads % count == 0 and 0 in (num_kv_heads % count, count % num_kv_heads)

    if not suits(num_ranks):
        counts = ", ".join(str(count) for count in range(1, num_heads + 1) if suits(count))
        raise InvalidArgumentError(
            f"tensor_parallel_size is {num_ranks}, but a model with {num_heads} heads and "
            f"{num_kv_heads} KV heads can be cut into {counts}"
        )
    first = rank * num_kv_heads // num_ranks
    return range(first, first + max(1, num_kv_heads // num_ranks))
