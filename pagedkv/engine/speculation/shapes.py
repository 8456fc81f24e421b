"""The sizes of the steps that verify drafts, and of a draft model's chunks. Each has a graph."""

import bisect

from pagedkv.engine.inputs import Shape
from pagedkv.engine.limits import Limits

# Up to about so many tokens, a pass is bound by reading the weights, and drafts are nearly free.
MAX_TOKENS = 128
NUMBERS_OF_DRAFTS = (1, 2, 4)  # and the bound
CATCH_UP_TOKENS = (32, 128, 512, 2048)


class DraftShapes:
    """Batches are padded to a power of two, and larger ones have room for fewer drafts."""

    def __init__(self, limits: Limits, max_drafts: int) -> None:
        budget = min(MAX_TOKENS, limits.max_tokens_beside_streams or limits.max_num_batched_tokens)
        counts = [*(count for count in NUMBERS_OF_DRAFTS if count < max_drafts), max_drafts]
        sizes = sorted({min(2**n, limits.max_num_seqs) for n in range(budget.bit_length())})
        self.choices = {
            size: [count for count in counts if size * (1 + count) <= budget]
            for size in sizes
            if 2 * size <= budget
        }
        """The numbers of drafts, rising, for each padded number of entries."""
        self._sizes = list(self.choices)

    def size_for(self, num_entries: int) -> int | None:
        """The padded number of entries, or `None` if so many get no drafts."""
        index = bisect.bisect_left(self._sizes, num_entries)
        return self._sizes[index] if index < len(self._sizes) else None

    def all(self) -> list[Shape]:
        return [shape_for(size, count) for size in self._sizes for count in self.choices[size]]


def catch_up_shapes(limits: Limits) -> list[Shape]:
    """Rising. They are among the shapes of the steps with prompt chunks."""
    sizes = sorted({min(size, limits.max_num_batched_tokens) for size in CATCH_UP_TOKENS})
    return [Shape(size, min(size, limits.max_num_seqs), is_decode=False) for size in sizes]


def shape_for(num_entries: int, num_drafts: int) -> Shape:
    width = 1 + num_drafts
    return Shape(num_entries * width, num_entries, is_decode=False, max_query_len=width)
