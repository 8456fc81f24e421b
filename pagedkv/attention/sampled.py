"""Sampled decode, which is approximate: it reads all of K, but only sampled rows of V."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pagedkv.attention import backends, checks, dispatch, making
from pagedkv.attention.call import Call, Sampling, Scale
from pagedkv.attention.making import Keys, Result, Scoring
from pagedkv.errors import BackendError, InvalidArgumentError

__all__ = ["SampledAttention", "exact_lengths", "sample_long_rows", "sampled_decode"]

METHODS = ("prop", "flash")
MAX_SAMPLES = 2**16  # counts come from float32 sums, which must resolve far less than one sample


@dataclass(frozen=True)
class SampledAttention:
    """Approximate attention for decoding rows that see at least `min_length` keys.

    Shorter rows stay exact. `method` and `num_samples` are those of `sampled_decode`.
    """

    method: str = "prop"
    num_samples: int = 128
    min_length: int = 4096

    def __post_init__(self) -> None:
        _check_method(self.method)
        _check_num_samples(self.num_samples)
        checks.integer("min_length", self.min_length, low=0)


def sampled_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_tables: Tensor | None,
    seq_lens: Tensor,
    *,
    num_samples: int,
    seeds: Tensor,
    layer: int = 0,
    method: str = "prop",
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
    validate: bool = False,
) -> Result:
    """An approximate, unbiased `paged_decode` that reads about `num_samples` values a head.

    `method` "prop" spends the samples where the attention is, and "flash" evenly over tiles of
    keys. A row's draws depend on its entry in `seeds` [batch], on `layer`, the head and the row's
    length, but not on the rest of the batch. The log-sum-exp is exact. See docs/sampled-decode.md.
    """
    keys = Keys(k_cache, v_cache, block_tables, seq_lens)
    scoring = Scoring(scale, window, soft_cap, k_scale, v_scale)
    call = making.decode_call(q, keys, scoring, out, return_lse)
    sampling = _sampling(call, method, num_samples, seeds, layer, 0)
    _attend(call, sampling, backend, validate)
    return making.result(call.out, call.lse)


def exact_lengths(settings: SampledAttention, seq_lens: Tensor, window: int | None) -> Tensor:
    """The lengths to give exact decode: 0 for each row that `sample_long_rows` will fill."""
    if _is_too_narrow(window, settings):
        return seq_lens
    return torch.where(seq_lens < settings.min_length, seq_lens, 0)


def sample_long_rows(
    settings: SampledAttention,
    out: Tensor,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_tables: Tensor | None,
    seq_lens: Tensor,
    *,
    seeds: Tensor,
    layer: int,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    backend: str | None = None,
) -> None:
    """`sampled_decode` into `out`, for only the rows that see at least `min_length` keys."""
    keys = Keys(k_cache, v_cache, block_tables, seq_lens)
    scoring = Scoring(scale, window, soft_cap, k_scale, v_scale)
    call = making.decode_call(q, keys, scoring, out, False)
    method, num_samples, min_length = settings.method, settings.num_samples, settings.min_length
    sampling = _sampling(call, method, num_samples, seeds, layer, int(min_length))
    if not _is_too_narrow(call.window, settings):
        _attend(call, sampling, backend, False)


def _is_too_narrow(window: int | None, settings: SampledAttention) -> bool:
    return window is not None and window < settings.min_length


def _sampling(
    call: Call, method: str, num_samples: int, seeds: Tensor, layer: int, min_length: int
) -> Sampling:
    checks.tensor("seeds", seeds, ("batch",), checks.INDEX_TYPES, call.q.device)
    checks.shape("seeds", seeds, call.q.shape[:1], "to match q")
    layer = checks.integer("layer", layer, low=0)
    return Sampling(
        _check_method(method), _check_num_samples(num_samples), seeds, layer, min_length
    )


def _attend(call: Call, sampling: Sampling, backend: str | None, validate: bool) -> None:
    backend = backends.canonical_name(backend, call.q.device)
    if backend not in ("triton", "torch"):
        raise BackendError(f"backend {backend!r} has no sampled decode; use 'triton' or 'torch'")
    dispatch.attend(call, backend, validate=validate, sampling=sampling)


def _check_method(method: Any) -> str:
    if not isinstance(method, str) or method not in METHODS:
        raise InvalidArgumentError(f"method must be 'prop' or 'flash', not {method!r}")
    return method


def _check_num_samples(num_samples: Any) -> int:
    return checks.integer("num_samples", num_samples, high=MAX_SAMPLES)
