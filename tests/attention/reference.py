"""Attention in float64, one row at a time, and hostile inputs to compare operators on."""

import dataclasses
import itertools
import math

import torch

from pagedkv.attention import DecodePlan

FP8 = torch.float8_e4m3fn
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2.5e-2}  # of an element
# Of a vector, relative to its length. Rounding the weights and the result gives up to half of this.
VECTOR_TOLERANCE = {torch.float32: 2e-5, torch.float16: 1.5e-3, torch.bfloat16: 1e-2}
LSE_TOLERANCE = 2e-3  # in 16 bits too, scores are summed in float32


def attention(
    q, k, v, *, causal=True, query_offset=None, scale=None, window=None, soft_cap=None,
    sinks=None, alibi_slopes=None,
):  # fmt: skip
    """(out, lse) of one sequence, whose tensors are [length, heads, dim]."""
    q, k, v = q.double(), k.double(), v.double()
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->qhk", q, k) * (q.shape[2] ** -0.5 if scale is None else scale)
    if soft_cap is not None:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    offset = len(k) - len(q) if query_offset is None else query_offset
    positions = torch.arange(len(q), device=q.device)[:, None, None] + offset
    behind = positions - torch.arange(len(k), device=q.device)
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.double()[:, None] * behind.abs()
    if causal:
        scores = scores.masked_fill((behind < 0) | (behind >= (window or math.inf)), -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.double()[:, None].expand(len(q), -1, 1)], -1)
        v = torch.cat([v, v.new_zeros(1, *v.shape[1:])])
    return torch.einsum("qhk,khd->qhd", scores.softmax(-1).nan_to_num(0), v), scores.logsumexp(-1)


def assert_close(result, expected, dtype=None, *, noise=0.0):
    """Compare (out, lse) pairs. NaN never passes; zero vectors and -inf must match exactly.

    The output of a long row is small, so a bound on its elements alone would let lost keys pass.
    `noise` is the relative error of a vector that an estimator adds to that of rounding.
    """
    (out, lse), (exact, exact_lse) = result, expected
    dtype = dtype or out.dtype
    out, exact = out.double(), exact.double()
    torch.testing.assert_close(out, exact, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])
    errors = ((out - exact).norm(dim=-1) / exact.norm(dim=-1)).nan_to_num(0, math.inf)
    assert (errors <= VECTOR_TOLERANCE[dtype] + noise).all(), (
        f"a vector is off by {errors.max():.3g}"
    )
    assert_lse_close(lse, exact_lse, dtype)


def assert_lse_close(lse, exact, dtype):
    assert lse.dtype == torch.float32
    bound = TOLERANCE[dtype] if dtype == torch.float32 else LSE_TOLERANCE
    rtol = bound if dtype == torch.float32 else 0
    torch.testing.assert_close(lse.double(), exact.double(), atol=bound, rtol=rtol)


@dataclasses.dataclass
class Batch:
    """Rows on shuffled pages, with NaN in every unused slot and garbage in unused table entries."""

    q: torch.Tensor
    k_cache: torch.Tensor
    v_cache: torch.Tensor
    block_tables: torch.Tensor | None
    seq_lens: torch.Tensor
    query_starts: torch.Tensor
    rows: list  # each row's (k, v)

    @property
    def decode(self):
        return self.q, self.k_cache, self.v_cache, self.block_tables, self.seq_lens

    @property
    def prefill(self):
        return *self.decode, self.query_starts

    def expected(self, k_scale=1.0, v_scale=1.0, alibi_slopes=None, **options):
        spans = itertools.pairwise(self.query_starts.tolist())
        results = []
        for row, ((start, end), (k, v)) in enumerate(zip(spans, self.rows, strict=True)):
            if alibi_slopes is not None:
                options["alibi_slopes"] = alibi_slopes.expand(len(self.rows), -1)[row]
            k, v = k.double() * k_scale, v.double() * v_scale
            results.append(attention(self.q[start:end], k, v, **options))
        return tuple(torch.cat(parts) for parts in zip(*results, strict=True))


def make_batch(
    device,
    seq_lens,
    query_lens=None,
    *,
    heads=(4, 2),
    dims=(32, 32),
    block_size=16,
    dtype=torch.float32,
    kv_dtype=None,
    mla=False,
    seed=0,
):
    """`block_size=None` makes a contiguous cache, and `mla` makes V a view of K."""
    generator = torch.Generator().manual_seed(seed)
    query_starts = [0, *itertools.accumulate(query_lens or [1] * len(seq_lens))]
    size = block_size or max(seq_lens) + 3
    counts = [-(-length // size) if block_size else 1 for length in seq_lens]
    num_blocks = sum(counts) + 2
    order = torch.randperm(num_blocks, generator=generator)
    pages = (order if block_size else torch.arange(num_blocks))[: sum(counts)].split(counts)
    tables = torch.full((len(seq_lens), max(counts) + 2), 2**30, dtype=torch.int32)
    tables[:, -1] = -7
    caches = [torch.full((num_blocks, size, heads[1], dim), math.nan) for dim in dims]
    rows = []
    for row, length in enumerate(seq_lens):
        tables[row, : counts[row]] = pages[row]
        k, v = (torch.randn(length, heads[1], dim, generator=generator) for dim in dims)
        keys = torch.arange(length)
        for cache, values in zip(caches, (k, v), strict=True):
            cache[pages[row][keys // size], keys % size] = values
        k, v = (x.to(device, kv_dtype or dtype) for x in (k, k[..., : dims[1]] if mla else v))
        rows.append((k, v))
    k_cache, v_cache = (cache.to(device, kv_dtype or dtype) for cache in caches)
    return Batch(
        torch.randn(query_starts[-1], heads[0], dims[0], generator=generator).to(device, dtype),
        k_cache,
        k_cache[..., : dims[1]] if mla else v_cache,
        tables.to(device) if block_size else None,
        torch.tensor(seq_lens, dtype=torch.int32, device=device),
        torch.tensor(query_starts, dtype=torch.int32, device=device),
        rows,
    )


def make_plan(batch, **changes):
    """A plan, not yet updated, for the shapes of `batch`."""
    _, block_size, num_kv_heads, v_head_dim = batch.v_cache.shape
    sizes = {
        "max_batch_size": max(8, len(batch.seq_lens)),
        "max_seq_len": 4096,
        "num_heads": batch.q.shape[1],
        "num_kv_heads": num_kv_heads,
        "head_dim": batch.q.shape[2],
        "v_head_dim": v_head_dim,
        "block_size": block_size,
        "dtype": batch.q.dtype,
        "kv_dtype": batch.k_cache.dtype if batch.k_cache.dtype == FP8 else None,
        "device": batch.q.device,
    }
    return DecodePlan(**sizes | changes)
