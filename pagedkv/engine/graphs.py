"""CUDA graphs for a fixed set of batch shapes, to which every step is padded."""

import bisect
import types
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pagedkv.engine import progress
from pagedkv.engine.inputs import Shape
from pagedkv.engine.limits import Limits
from pagedkv.scheduler import Step

# Matrix products work on tiles of this many tokens, and a partly filled one is no faster.
MIN_GAP = 64

Forward = Callable[[Shape], tuple[Tensor, ...]]


class Buckets:
    """The shapes that steps are padded to."""

    def __init__(self, limits: Limits, *, may_share: bool = False) -> None:
        self._may_share = may_share
        num_seqs, budget = limits.max_num_seqs, limits.max_num_batched_tokens
        decode_sizes = _sizes(num_seqs, first=1, per_doubling=8)
        mixed_sizes = _sizes(budget, first=32, per_doubling=4)
        self._decode = [Shape(size, size, is_decode=True) for size in decode_sizes]
        self._mixed = [Shape(size, min(size, num_seqs), is_decode=False) for size in mixed_sizes]

    def fit(self, step: Step) -> Shape:
        shapes = self._decode if step.num_decodes == len(step.rows) else self._mixed
        return shapes[bisect.bisect_left(shapes, (step.num_tokens,))]

    def largest_first(self) -> list[Shape]:
        """In this order, each graph fits into the memory of those before it."""
        shapes = self._mixed + self._decode
        if self._may_share:
            shapes += [s._replace(shares_prefixes=True) for s in shapes if s.num_entries > 1]
        return sorted(shapes, reverse=True)


class Graphs:
    """`forward`, captured once for each shape on the current stream.

    All graphs share one pool of memory, so the results of a replay last only until the next.
    """

    def __init__(self, forward: Forward, shapes: Sequence[Shape], *, warm_each: bool) -> None:
        """A plain call comes first for each shape, or else for the first shape of each kind.

        That call allocates whatever outlives it, which a capture must not do. It takes as long as
        the capture, and Triton can compile without it, but `torch.compile` cannot.
        """
        pool = torch.cuda.graph_pool_handle()
        self._graphs: dict[Shape, tuple[torch.cuda.CUDAGraph, tuple[Tensor, ...]]] = {}
        warm_kinds: set[object] = set()
        for shape in progress.counted("Compiling kernels and capturing graphs", shapes):
            kind = shape if shape.max_query_len else (shape.is_decode, shape.shares_prefixes)
            if warm_each or kind not in warm_kinds:
                forward(shape)
                warm_kinds.add(kind)
            graph = torch.cuda.CUDAGraph()
            # torch.cuda.graph() would sync and empty the allocator's cache for every graph.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                results = tuple(result.contiguous() for result in forward(shape))
            finally:
                graph.capture_end()
            self._graphs[shape] = graph, tuple(map(_borrow, results))
            del results

    def replay(self, shape: Shape) -> tuple[Tensor, ...]:
        graph, results = self._graphs[shape]
        graph.replay()
        return results


def _sizes(largest: int, *, first: int, per_doubling: int) -> list[int]:
    """Doubling up to `MIN_GAP`, and from there on `per_doubling` even gaps at most."""
    sizes, size = [], first
    while size < largest:
        sizes.append(size)
        power_of_two = 1 << (size.bit_length() - 1)
        size += max(min(size, MIN_GAP), power_of_two // per_doubling)
    return [*sizes, largest]


def _borrow(tensor: Tensor) -> Tensor:
    """A view that does not own its memory, so that the pool can give it to other graphs too."""
    memory = types.SimpleNamespace(
        __cuda_array_interface__={
            "data": (tensor.data_ptr(), False),
            "shape": (tensor.nbytes,),
            "typestr": "|u1",
            "version": 2,
        }
    )
    return torch.as_tensor(memory, device=tensor.device).view(tensor.dtype).view(tensor.shape)
