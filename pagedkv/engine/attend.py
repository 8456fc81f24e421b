"""The `attend` that a model is given: write K and V to the cache, then attend over it."""

import functools
from typing import Any

from torch import Tensor

from pagedkv.attention import DecodePlan, paged_decode, paged_prefill, write_kv
from pagedkv.attention.sampled import exact_lengths, sample_long_rows
from pagedkv.cache import KVCache
from pagedkv.engine.inputs import ModelInputs, Shape
from pagedkv.engine.layers import Rope, rope_and_write_kv
from pagedkv.engine.policy import AttentionPolicy
from pagedkv.engine.sampling.sampler import Sampler
from pagedkv.errors import InvalidArgumentError


class PagedAttend:
    """The `Attend` of one forward pass."""

    def __init__(
        self,
        cache: KVCache,
        batch: ModelInputs,
        shape: Shape,
        policy: AttentionPolicy,
        sampler: Sampler,
    ) -> None:
        self._cache = cache
        self._batch = batch
        self._shape = shape
        self._policy = policy
        self._sampler = sampler
        # Prefill takes decoding entries too, but it neither shares their prefixes nor samples.
        self._decodes_apart = shape.shares_prefixes or policy.sampled is not None
        self._planned: dict[int | None, tuple[Tensor, DecodePlan | None]] = {}  # by window

    def __call__(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        rope: Rope | None = None,
        scale: float | None = None,
        window: int | None = None,
        soft_cap: float | None = None,
        **unknown: Any,
    ) -> Tensor:
        if unknown:
            raise InvalidArgumentError(f"the attend option {min(unknown)!r} is not supported")
        batch, backend = self._batch, self._policy.backend
        caches = self._cache.layer(layer)
        if window not in self._planned and (self._shape.is_decode or self._decodes_apart):
            self._plan(window)  # first, so that the write and the attention are adjacent kernels
        if rope is None:
            writer = "triton" if backend == "triton" else "torch"
            write_kv(k, v, *caches, batch.slots, backend=writer)
        else:
            q = rope_and_write_kv(q, k, v, *caches, batch.slots, rope)

        paged = (*caches, batch.block_tables)
        options: dict[str, Any] = {
            "scale": scale,
            "window": window,
            "soft_cap": soft_cap,
            "backend": backend,
        }
        if self._shape.is_decode:
            return self._decode(layer, q, paged, options)
        if not self._decodes_apart:
            return paged_prefill(q, *paged, batch.seq_lens, batch.query_starts, **options)
        # Decoding entries come first, so entry i is token i. Each call sees no keys for the
        # other's entries, and gives them zeros.
        count = self._shape.num_entries
        decoded = self._decode(layer, q[:count], paged, options)
        out = paged_prefill(q, *paged, self._chunk_lens, batch.query_starts, **options)
        out[:count].add_(decoded)
        return out

    def _plan(self, window: int | None) -> None:
        lens = self._batch.decode_lens
        if self._policy.sampled is not None:
            lens = exact_lengths(self._policy.sampled, lens, window)
        plan = self._policy.plan(window, share_prefixes=self._shape.shares_prefixes)
        if plan is not None:
            plan.update(self._batch.block_tables, lens)
        self._planned[window] = lens, plan

    def _decode(
        self, layer: int, q: Tensor, paged: tuple[Tensor, Tensor, Tensor], options: dict[str, Any]
    ) -> Tensor:
        exact_lens, plan = self._planned[options["window"]]
        out = paged_decode(q, *paged, exact_lens, plan=plan, **options)
        if (sampled := self._policy.sampled) is not None:
            inputs = (q, *paged, self._batch.decode_lens)
            sample_long_rows(sampled, out, *inputs, seeds=self._seeds, layer=layer, **options)
        return out

    @functools.cached_property
    def _chunk_lens(self) -> Tensor:
        return self._batch.seq_lens - self._batch.decode_lens

    @functools.cached_property
    def _seeds(self) -> Tensor:
        return self._sampler.noise_keys(self._batch.rows)
