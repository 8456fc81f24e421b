"""The `attend` that a model is given: write K and V to the cache, then attend over it."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional

from pagedkv.attention import DecodePlan, checks, making, paged_decode, paged_prefill, write_kv
from pagedkv.attention.sampled import exact_lengths, sample_long_rows
from pagedkv.engine.blocks import Blocks
from pagedkv.engine.checks import is_integer
from pagedkv.engine.inputs import ModelInputs, Shape
from pagedkv.engine.keys import Keys, own_chunks, whole_sequences
from pagedkv.engine.layers import Rope, rope_and_write_kv
from pagedkv.engine.model.specs import KVSpec
from pagedkv.engine.policy import AttentionPolicy, Source
from pagedkv.engine.sampling.sampler import Sampler
from pagedkv.engine.states import RowStates
from pagedkv.errors import InvalidArgumentError


class PagedAttend:
    """The `Attend` of one forward pass. `batches` has the step's inputs for each block table."""

    def __init__(
        self,
        blocks: Blocks,
        states: RowStates | None,
        batches: Sequence[ModelInputs],
        shape: Shape,
        policy: AttentionPolicy,
        sampler: Sampler,
    ) -> None:
        self.is_decode = shape.is_decode
        self.slots = batches[0].slots  # negative for padding
        self._blocks = blocks
        self._states = states
        self._batches = batches
        self._shape = shape
        self._policy = policy
        self._sampler = sampler
        # Prefill takes decoding entries too, but it neither shares their prefixes nor samples.
        self._decodes_apart = shape.shares_prefixes or policy.sampled is not None
        is_short = shape.is_decode or shape.max_query_len > 0
        self._is_one_row = shape.num_entries == 1 and is_short and not self._decodes_apart
        # Each of these is worked out for the first layer that needs it.
        self._keys: dict[Source, Keys] = {}
        self._prompt_lens: dict[int | None, Tensor] = {}  # by `Source.chunk`
        self._exact_lens: dict[tuple[int | None, int | None], Tensor] = {}  # and by window
        self._updated: set[DecodePlan] = set()

    def __call__(
        self,
        layer: int,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        *,
        rope: Rope | None = None,
        scale: float | None = None,
        window: int | None = None,
        soft_cap: float | None = None,
        sinks: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        **unknown: Any,
    ) -> Tensor:
        if unknown:
            raise InvalidArgumentError(f"the attend option {min(unknown)!r} is not supported")
        policy, layout = self._policy, self._policy.layout
        if not is_integer(layer) or layer not in layout.attention:
            raise InvalidArgumentError(
                f"layer {layer!r} is not one of the model's attention layers"
            )
        _check_call(layer, layout.attention[layer], k, v, rope, window)
        options: dict[str, Any] = {
            "scale": scale,
            "window": window,
            "soft_cap": soft_cap,
            "backend": policy.backend,
        }
        if policy.is_invariant:
            options["batch_invariant"] = True
        for name, per_head in ("sinks", sinks), ("alibi_slopes", alibi_slopes):
            if per_head is not None:
                options[name] = self._checked_per_head(name, per_head)

        source, caches = policy.sources[layer], self._blocks.layers[layout.owner(layer)]
        scales = self._cache_scales(layout.owner(layer))
        options |= scales
        keys = self._keys_of(source)
        if self._is_one_row and rope is not None and source.chunk is None:
            out = self._one_row((q, k, v), caches, keys, rope, options)
            if out is not None:
                return out
        decodes = self.is_decode or self._decodes_apart
        # First, so that the write and the attention are adjacent kernels.
        planned = self._plan(layer, keys, window) if decodes else None
        if k is not None:
            q = self._write(q, k, v, caches, self._batches[source.group].slots, rope, scales)

        paged = (*caches, keys.block_tables)
        if planned is None:
            if self._shape.max_query_len:
                options["max_query_len"] = self._shape.max_query_len
            return paged_prefill(q, *paged, keys.seq_lens, keys.query_starts, **options)
        if self.is_decode:
            return self._decode(layer, q, caches, keys, planned, options)
        # Decoding entries come first, so entry i is token i. Each call sees no keys for the
        # other's entries, and gives them zeros.
        count = self._shape.num_entries
        decoded = self._decode(layer, q[:count], caches, keys, planned, options)
        out = paged_prefill(q, *paged, self._lens_of_prompts(source), keys.query_starts, **options)
        out[:count].add_(decoded)
        return out

    def state(self, layer: int) -> tuple[tuple[Tensor, ...], Tensor, Tensor]:
        if self._states is None or not is_integer(layer) or layer not in self._states.layers:
            raise InvalidArgumentError(f"layer {layer!r} has no StateSpec in model.layer_specs")
        return self._states.layers[layer], self._state_indices, self._batches[0].query_starts

    def _one_row(
        self,
        qkv: tuple[Tensor, Any, Any],
        caches: tuple[Tensor, Tensor],
        keys: Keys,
        rope: Rope,
        options: dict[str, Any],
    ) -> Tensor | None:
        """The result of the kernels for one token and its drafts, or `None` if they refuse."""
        given = {name for name, value in options.items() if value is not None}
        if options["backend"] != "triton" or given - {"backend", "scale", "window"}:
            return None
        from pagedkv.engine.layers import one_row  # needs Triton

        if not one_row.serves(*qkv, *caches):
            return None
        q, k, v = qkv
        lens, starts = (
            (keys.decode_lens, None) if self.is_decode else (keys.seq_lens, keys.query_starts)
        )
        row = making.Keys(*caches, keys.block_tables, lens)
        scoring = making.Scoring(options["scale"], options["window"], None, None, None)
        checks.paged(q, *row)
        call = making.call(q, row, scoring, out=None, return_lse=False)
        one_row.attend(call._replace(query_starts=starts), k, v, rope)
        return call.out

    def _checked_per_head(self, name: str, values: Tensor) -> Tensor:
        if self._policy.sampled is not None:
            raise InvalidArgumentError(f"sampled_attention does not support {name}")
        if not isinstance(values, Tensor) or values.ndim != 1:
            raise InvalidArgumentError(f"{name} must be a tensor [num_heads]")
        return values

    def _cache_scales(self, layer: int) -> dict[str, Any]:
        layout = self._policy.layout
        if layout.kv_dtype.itemsize > 1:
            return {}
        spec = layout.attention[layer]
        return {"k_scale": spec.k_scale, "v_scale": spec.k_scale if spec.latent else spec.v_scale}

    def _keys_of(self, source: Source) -> Keys:
        if source not in self._keys:
            batch, block_size = self._batches[source.group], self._policy.layout.block_size
            if source.chunk is None:
                self._keys[source] = whole_sequences(batch)
            else:
                self._keys[source] = own_chunks(batch, self._shape, source.chunk, block_size)
        return self._keys[source]

    def _lens_of_prompts(self, source: Source) -> Tensor:
        """`seq_lens`, but 0 for the rows that decode."""
        if source.chunk not in self._prompt_lens:
            seq_lens, decode_lens = self._keys[source].seq_lens, self._keys[source].decode_lens
            if num_more := len(seq_lens) - len(decode_lens):
                decode_lens = functional.pad(decode_lens, (0, num_more))
            self._prompt_lens[source.chunk] = seq_lens - decode_lens
        return self._prompt_lens[source.chunk]

    def _plan(self, layer: int, keys: Keys, window: int | None) -> tuple[Tensor, DecodePlan | None]:
        """The lengths of the rows that decode exactly, and their plan."""
        policy, lens = self._policy, keys.decode_lens
        if policy.sampled is not None:
            reach = policy.sources[layer].chunk, window
            if reach not in self._exact_lens:
                self._exact_lens[reach] = exact_lengths(policy.sampled, lens, window)
            lens = self._exact_lens[reach]
        plan = policy.plan(window, share_prefixes=self._shape.shares_prefixes, layer=layer)
        if plan is not None and plan not in self._updated:
            plan.update(keys.decode_tables, lens)
            self._updated.add(plan)
        return lens, plan

    def _write(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        caches: tuple[Tensor, Tensor],
        slots: Tensor,
        rope: Rope | None,
        scales: dict[str, Any],
    ) -> Tensor:
        if v is None:  # a latent
            v = k[..., : caches[1].shape[-1]]
        if rope is not None:
            return rope_and_write_kv(q, k, v, *caches, slots, rope, **scales)
        writer = "triton" if self._policy.backend == "triton" else "torch"
        write_kv(k, v, *caches, slots, backend=writer, **scales)
        return q

    def _decode(
        self,
        layer: int,
        q: Tensor,
        caches: tuple[Tensor, Tensor],
        keys: Keys,
        planned: tuple[Tensor, DecodePlan | None],
        options: dict[str, Any],
    ) -> Tensor:
        paged, (exact_lens, plan) = (*caches, keys.decode_tables), planned
        out = paged_decode(q, *paged, exact_lens, plan=plan, **options)
        if (sampled := self._policy.sampled) is not None:
            inputs = (q, *paged, keys.decode_lens)
            sample_long_rows(sampled, out, *inputs, seeds=self._seeds, layer=layer, **options)
        return out

    @functools.cached_property
    def _state_indices(self) -> Tensor:
        assert self._states is not None
        return self._states.indices(self._batches[0])

    @functools.cached_property
    def _seeds(self) -> Tensor:
        return self._sampler.noise_keys(self._batches[0].rows)


def _check_call(
    layer: int, spec: KVSpec, k: object, v: object, rope: Rope | None, window: Any
) -> None:
    """Refuse a call that is not what the layer's spec announced."""
    writes = spec.shares is None
    for name, given, wanted in ("k", k, writes), ("v", v, writes and not spec.latent):
        if not (isinstance(given, Tensor) if wanted else given is None):
            kind = "a tensor" if wanted else "None"
            raise InvalidArgumentError(f"{name} must be {kind} in layer {layer}, which is {spec}")
    if rope is not None and (v is None or spec.value_dim != spec.head_dim):
        raise InvalidArgumentError(
            f"the attend option 'rope' needs k and v of one head size, but layer {layer} is {spec}"
        )
    if spec.window is not None and not (is_integer(window) and window <= spec.window):
        raise InvalidArgumentError(
            f"window must be at most {spec.window} in layer {layer}, as its KVSpec promises, "
            f"not {window!r}"
        )
