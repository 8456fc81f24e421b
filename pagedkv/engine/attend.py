"""The `attend` that a model is given: write K and V to the cache, then attend over it."""

from typing import Any

from torch import Tensor

from pagedkv.attention import DecodePlan, paged_decode, paged_prefill, write_kv
from pagedkv.cache import KVCache
from pagedkv.engine.layers import Rope, rope_and_write_kv
from pagedkv.engine.model import LoadedModel
from pagedkv.engine.options import Limits
from pagedkv.engine.rows import Batch, Shape
from pagedkv.errors import InvalidArgumentError


class DecodePlans:
    """One plan for each window that the model's layers use, made when it is first needed."""

    def __init__(self, loaded: LoadedModel, limits: Limits) -> None:
        self._plans: dict[int | None, DecodePlan] = {}
        self._settings: dict[str, Any] = {
            "max_batch_size": limits.max_num_seqs,
            "max_seq_len": limits.max_model_len,
            "num_heads": loaded.model.num_heads,
            "num_kv_heads": loaded.model.num_kv_heads,
            "head_dim": loaded.model.head_dim,
            "block_size": limits.block_size,
            "dtype": loaded.dtype,
            "device": loaded.device,
        }

    def get(self, k_cache: Tensor, window: int | None) -> DecodePlan:
        if window not in self._plans:
            self._plans[window] = DecodePlan(
                **self._settings, kv_dtype=k_cache.dtype, window=window
            )
        return self._plans[window]


class PagedAttend:
    """The `Attend` of one forward pass."""

    def __init__(
        self, cache: KVCache, batch: Batch, shape: Shape, backend: str, plans: DecodePlans | None
    ) -> None:
        self._cache = cache
        self._batch = batch
        self._shape = shape
        self._backend = backend
        self._plans = plans
        self._updated_plans: set[DecodePlan] = set()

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
        batch = self._batch
        k_cache, v_cache = self._cache.layer(layer)
        # Planning comes first, so that the write and the attention are adjacent kernels.
        plan = self._plan(k_cache, window)
        if rope is None:
            backend = "triton" if self._backend == "triton" else "torch"
            write_kv(k, v, k_cache, v_cache, batch.slots, backend=backend)
        else:
            q = rope_and_write_kv(q, k, v, k_cache, v_cache, batch.slots, rope)
        inputs = (q, k_cache, v_cache, batch.block_tables, batch.seq_lens)
        options: dict[str, Any] = {
            "scale": scale,
            "window": window,
            "soft_cap": soft_cap,
            "backend": self._backend,
        }
        if self._shape.is_decode:
            return paged_decode(*inputs, plan=plan, **options)
        return paged_prefill(*inputs, batch.query_starts, **options)

    def _plan(self, k_cache: Tensor, window: int | None) -> DecodePlan | None:
        if self._plans is None or not self._shape.is_decode:
            return None
        plan = self._plans.get(k_cache, window)
        if plan not in self._updated_plans:
            plan.update(self._batch.block_tables, self._batch.seq_lens)
            self._updated_plans.add(plan)
        return plan
