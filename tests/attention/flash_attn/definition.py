"""flash-attn's documented results in float64, with its own conventions."""

import math

import torch

from tests.attention.reference import assert_close


def attention(
    q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None
):
    """One sequence, [length, heads, dim]. The log-sum-exp is [heads, queries], +inf if empty."""
    group = q.shape[1] // k.shape[1]
    k, v = (x.double().repeat_interleave(group, dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * (softmax_scale or q.shape[2] ** -0.5)
    if softcap > 0:
        scores = softcap * torch.tanh(scores / softcap)
    left, right = (math.inf if side < 0 else side for side in window_size)
    positions = torch.arange(len(k) - len(q), len(k), device=q.device)
    ahead = torch.arange(len(k), device=q.device) - positions[:, None]
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.double()[:, None, None] * ahead.abs()
    scores = scores.masked_fill((ahead < -left) | (ahead > (0 if causal else right)), -math.inf)
    out, lse = (
        torch.einsum("hqk,khd->qhd", scores.softmax(-1).nan_to_num(0), v),
        scores.logsumexp(-1),
    )
    return out, lse.masked_fill(lse == -math.inf, math.inf)


def batched(q, rows, alibi_slopes=None, **options):
    """`rows` holds the (k, v) of each row of `q`."""
    slopes = [None] * len(q) if alibi_slopes is None else alibi_slopes
    results = [
        attention(queries, *row, alibi_slopes=own, **options)
        for queries, row, own in zip(q, rows, slopes, strict=True)
    ]
    return tuple(torch.stack(parts) for parts in zip(*results, strict=True))


def ragged(q, starts, rows, **options):
    starts = starts.tolist()
    results = [
        attention(q[starts[i] : starts[i + 1]], *row, **options) for i, row in enumerate(rows)
    ]
    outs, lses = zip(*results, strict=True)
    return torch.cat(outs), torch.cat(lses, dim=1)


def rotate(x, positions, cos, sin, interleaved):
    """Turn pairs of `x` [tokens, heads, dim] as complex numbers."""
    pairs = torch.arange(cos.shape[1], device=x.device)
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    turned = x.double()
    turn = torch.complex(cos.double(), sin.double())[positions, None]
    product = torch.complex(turned[..., first], turned[..., second]) * turn
    turned[..., first], turned[..., second] = product.real, product.imag
    return turned.to(x.dtype)


def random(like, *shape):
    """Seeded by the shape, so that two draws of one shape must come from one call."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(like)


def angles(like, positions, pairs):
    turns = random(like, positions, pairs) * 3
    return turns.cos(), turns.sin()


def assert_same(result, expected):
    out, lse = result[:2]
    assert out.is_contiguous()
    assert lse.is_contiguous()
    assert_close((out, lse), expected)
