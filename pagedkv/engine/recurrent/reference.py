"""The recurrent operators in plain torch. They read the batch's layout on the host."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

NORM_EPS = 1e-6
CHUNK_TOKENS = 64


class Gating(NamedTuple):
    """How a layer's projections `a` and `b` become its gates. The tensors are [heads]::

    log_decay = -exp(log_rate) softplus(a + bias)
    beta = max_beta sigmoid(b)
    """

    log_rate: Tensor
    bias: Tensor
    max_beta: float = 1.0


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor,
    indices: Tensor,
    query_starts: Tensor,
    silu: bool = False,
    is_decode: bool = False,
) -> Tensor:
    out = x.new_zeros(x.shape)
    for slot, start, stop in _entries(indices, query_starts):
        inputs = torch.cat([state[slot], x[start:stop]])
        total = (inputs.float().unfold(0, weight.shape[1], 1) * weight).sum(-1)
        total = total if bias is None else total + bias
        out[start:stop] = functional.silu(total) if silu else total
        state[slot] = inputs[stop - start :]
    return out


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor,
    indices: Tensor,
    query_starts: Tensor,
    gating: Gating | None = None,
    is_decode: bool = False,
) -> Tensor:
    if gating is not None:
        rates = gating.log_rate.float().exp()
        log_decay = -rates * functional.softplus(log_decay.float() + gating.bias)
        beta = gating.max_beta * beta.float().sigmoid()
    out, group = v.new_zeros(v.shape), v.shape[1] // k.shape[1]
    q, k = (_unit(x.float()).repeat_interleave(group, dim=1) for x in (q, k))
    inputs = [x.float().transpose(0, 1) for x in (q * q.shape[2] ** -0.5, k, v, log_decay, beta)]
    for slot, start, stop in _entries(indices, query_starts):
        for first in range(start, stop, CHUNK_TOKENS):
            chunk = slice(first, min(first + CHUNK_TOKENS, stop))
            out[chunk] = _advance(state[slot], *(x[:, chunk] for x in inputs)).transpose(0, 1)
    return out


def _advance(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> Tensor:
    """A chunk [heads, tokens, ...] at once: its tokens' updates solve a triangular system."""
    # Float64, since the difference of two long sums may be a small one.
    totals = log_decay.double().cumsum(1)[..., None]
    from_start = totals.exp().float()
    between = (totals - totals.mT).tril().exp().tril().float()  # [i, j]: from token j to token i
    beta = beta[..., None]
    updates = torch.linalg.solve_triangular(
        beta * between * (k @ k.mT),
        beta * (v - from_start * (k @ state)),
        upper=False,
        unitriangular=True,
    )
    out = from_start * (q @ state) + (between * (q @ k.mT)) @ updates
    state.mul_(from_start[:, -1:]).add_((k.mT * between[:, -1:]) @ updates)
    return out


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + NORM_EPS)


def _entries(indices: Tensor, query_starts: Tensor) -> Iterator[tuple[int, int, int]]:
    """The slot, first token and end of each entry that has tokens."""
    spans = itertools.pairwise(query_starts.tolist())
    for slot, (start, stop) in zip(indices.tolist(), spans, strict=True):
        if start < stop:
            yield slot, start, stop
