"""Random tensors for a case, and the float32 result that a kernel must match to be timed."""

import functools
import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from pagedkv.tuning import timing
from pagedkv.tuning.cases import Case

TOLERANCE = 0.02  # rounding to bf16 gives the worst of a million output vectors about 0.006
REFERENCE_QUERIES = 256  # at a time, which bounds the reference's matrix of scores


class Inputs:
    """The arguments of a case, with enough copies of its cache that none stays in L2.

    Pages are shuffled. A dense case has no block tables: its caches are `[batch, len, heads, dim]`
    views of head-major memory, so that `.transpose(1, 2)` is contiguous.
    """

    def __init__(
        self, case: Case, device: torch.device | str = "cuda", *, num_copies: int | None = None
    ) -> None:
        self.case = case
        self._generator = torch.Generator(device).manual_seed(0)
        starts = [0, *itertools.accumulate(queries for queries, _ in case.rows)]
        self.q = self._random(starts[-1], case.num_heads, case.head_dim)
        self.query_starts = torch.tensor(starts, dtype=torch.int32, device=device)
        self.seq_lens = torch.tensor(case.seq_lens, dtype=torch.int32, device=device)
        self.block_tables: Tensor | None = None
        num_blocks = case.batch_size
        if case.block_size is not None:
            self.block_tables = _shuffled_tables(case, case.block_size).to(device)
            num_blocks = int(self.block_tables.max()) + 1
        num_copies = num_copies or timing.num_copies(case.num_bytes)
        keys = self._random_caches(num_copies, num_blocks, case.head_dim)
        if case.v_in_k:
            values = keys[..., : case.value_dim]
        else:
            values = self._random_caches(num_copies, num_blocks, case.value_dim)
        self.caches = list(zip(keys.unbind(), values.unbind(), strict=True))

    def calls(self, attend: Callable[[Tensor, Tensor], object]) -> list[Callable[[], object]]:
        """`attend(k_cache, v_cache)` bound to each copy, as `timing` takes them."""
        return [functools.partial(attend, *cache) for cache in self.caches]

    def error(self, out: Tensor) -> float:
        """The `relative_error` of an output for the first copy."""
        return relative_error(out.reshape(self.expected.shape), self.expected)

    @functools.cached_property
    def expected(self) -> Tensor:
        """The output for the first copy, by the definition of attention, in float32."""
        outs = []
        for row, q in enumerate(self.q.split([queries for queries, _ in self.case.rows])):
            k, v = (self._gather(cache, row) for cache in self.caches[0])
            for first in range(0, len(q), REFERENCE_QUERIES):
                position = len(k) - len(q) + first if self.case.causal else len(k)
                outs.append(_attend(q[first : first + REFERENCE_QUERIES].float(), k, v, position))
        return torch.cat(outs)

    def _gather(self, cache: Tensor, row: int) -> Tensor:
        length = self.case.seq_lens[row]
        if self.block_tables is None:
            return cache[row, :length].float()
        blocks = self.block_tables[row, : math.ceil(length / cache.shape[1])]
        return cache[blocks].flatten(0, 1)[:length].float()

    def _random(self, *shape: int) -> Tensor:
        device = self._generator.device
        return torch.randn(shape, generator=self._generator, dtype=self.case.dtype, device=device)

    def _random_caches(self, num_copies: int, num_blocks: int, dim: int) -> Tensor:
        case = self.case
        if case.block_size is None:
            shape = num_copies, num_blocks, case.num_kv_heads, max(case.seq_lens), dim
            return self._random(*shape).to(case.cache_dtype).transpose(2, 3)
        shape = num_copies, num_blocks, case.block_size, case.num_kv_heads, dim
        return self._random(*shape).to(case.cache_dtype)


def relative_error(out: Tensor, expected: Tensor) -> float:
    """Of the worst vector; inf for NaN."""
    difference = out.float() - expected.float()
    worst = float((difference.norm(dim=-1) / expected.float().norm(dim=-1)).max())
    return math.inf if math.isnan(worst) else worst


def _shuffled_tables(case: Case, block_size: int) -> Tensor:
    counts = torch.tensor([math.ceil(length / block_size) for length in case.seq_lens])
    num_shared = case.num_shared // block_size
    owned = torch.arange(int(counts.max())) < counts[:, None]
    owned[1:, :num_shared] = False
    tables = torch.zeros(owned.shape, dtype=torch.int32)
    generator = torch.Generator().manual_seed(0)
    tables[owned] = torch.randperm(int(owned.sum()), generator=generator, dtype=torch.int32)
    tables[1:, :num_shared] = tables[0, :num_shared]
    return tables


def _attend(q: Tensor, k: Tensor, v: Tensor, position: int) -> Tensor:
    """Query i sees the keys up to `position + i`. All three are `[len, heads, dim]`."""
    grouped = q.unflatten(1, (k.shape[1], -1)) / math.sqrt(q.shape[-1])
    scores = torch.einsum("qhgd,khd->hgqk", grouped, k)
    if position + 1 < len(k):
        hidden = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).triu(position + 1)
        scores.masked_fill_(hidden, -math.inf)
    return torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), v).flatten(1, 2)
