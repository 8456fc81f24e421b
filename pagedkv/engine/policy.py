"""How an engine attends: its back end, its plans, and when it reads fewer bytes."""

from typing import Any, NamedTuple

import torch

from pagedkv.attention import DecodePlan, backends
from pagedkv.attention.tiles import prefixes as tiles
from pagedkv.engine.layout import Layout
from pagedkv.engine.limits import Limits
from pagedkv.engine.model import LoadedModel
from pagedkv.engine.model.specs import read_layer_specs
from pagedkv.engine.options import EngineOptions
from pagedkv.errors import BackendError
from pagedkv.scheduler import Step

OWN_BACKENDS = ("triton", "torch")


class Source(NamedTuple):
    """Which keys a layer attends to."""

    group: int
    chunk: int | None


class AttentionPolicy:
    """All about attention that lasts from step to step."""

    def __init__(self, loaded: LoadedModel, limits: Limits, options: EngineOptions) -> None:
        self.backend = _resolve_backend(options, loaded.device)
        self.sampled = options.sampled_attention
        self.is_invariant = options.deterministic
        kv_dtype = options.kv_dtype(loaded.dtype)
        self.layout = layout = Layout(read_layer_specs(loaded.model), limits, kv_dtype)
        if layout.states and options.enable_prefix_caching and self.backend not in OWN_BACKENDS:
            # Other kernels may multiply by the unused slots of a block, where a snapshot was.
            raise BackendError(
                f"attention_backend {self.backend!r} needs enable_prefix_caching=False for a model "
                "with recurrent state"
            )
        self.sources = {
            layer: Source(layout.places[layout.owner(layer)].group, limits.binding(spec.chunk))
            for layer, spec in layout.attention.items()
        }

        # With fewer, a sharing plan would search, launch its extra kernels, and share nothing.
        layer_bytes = [sum(layout.tensor_bytes(spec)) for spec in layout.attention.values()]
        self._min_shared_blocks = max(1, tiles.MIN_GAIN_BYTES // max(layer_bytes, default=1))
        most_shared_blocks = (limits.max_num_seqs - 1) * limits.max_blocks_per_seq
        self.may_share = (
            options.share_prefixes
            and not self.is_invariant
            and bool(layout.attention)
            and self.backend == "triton"
            and most_shared_blocks >= self._min_shared_blocks
        )
        self._plans: dict[tuple[int | None, ...], DecodePlan] = {}
        self._plan_settings: dict[str, Any] = {
            "max_batch_size": limits.max_num_seqs,
            "max_seq_len": limits.max_model_len,
            "block_size": limits.block_size,
            "dtype": loaded.dtype,
            "kv_dtype": kv_dtype,
            "device": loaded.device,
        }

    def shares(self, step: Step) -> bool:
        """Whether the plan should look for common prefixes. A wrong guess costs only time."""
        is_worth_it = step.num_decodes > 1 and step.num_shared_blocks >= self._min_shared_blocks
        return self.may_share and is_worth_it

    def plan(
        self, window: int | None, *, share_prefixes: bool, layer: int = 0
    ) -> DecodePlan | None:
        """Made when first asked for, since only a call knows its window. Like layers have one."""
        if self.backend != "triton" or self.is_invariant:
            return None
        spec, (group, chunk) = self.layout.attention[layer], self.sources[layer]
        sizes = spec.num_heads, spec.num_kv_heads, spec.head_dim, spec.value_dim
        # Only a plan that shares prefixes depends on the block tables.
        key = (*sizes, window, chunk, group if share_prefixes else None)
        if key not in self._plans:
            self._plans[key] = DecodePlan(
                **self._plan_settings,
                num_heads=spec.num_heads,
                num_kv_heads=spec.num_kv_heads,
                head_dim=spec.head_dim,
                v_head_dim=spec.value_dim,
                window=window,
                share_prefixes=share_prefixes,
            )
        return self._plans[key]


def _resolve_backend(options: EngineOptions, device: torch.device) -> str:
    try:
        backend = backends.resolve(options.attention_backend, device)
    except BackendError as error:
        raise BackendError(f"attention_backend: {error}") from None
    if options.sampled_attention is not None and backend not in OWN_BACKENDS:
        raise BackendError(
            f"sampled_attention needs attention_backend 'triton' or 'torch', not {backend!r}"
        )
    if options.deterministic and backend not in OWN_BACKENDS:
        raise BackendError(
            f"deterministic=True needs attention_backend 'triton' or 'torch', not {backend!r}"
        )
    return backend
