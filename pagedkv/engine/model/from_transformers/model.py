"""A transformers model as a `Model`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from pagedkv.engine import progress
from pagedkv.engine.model.check import check_model, state_tensors
from pagedkv.engine.model.checkpoint import describe
from pagedkv.engine.model.from_transformers import (
    copies,
    fused,
    latent,
    passes,
    positions,
    recurrent,
)
from pagedkv.engine.model.from_transformers.attention import (
    paged_attention,
    take_over_query_scaling,
)
from pagedkv.engine.model.from_transformers.syncs import find_sync
from pagedkv.engine.model.from_transformers.tracing import trace, traced_mask
from pagedkv.engine.model.protocols import Attend
from pagedkv.engine.model.settings import Settings
from pagedkv.engine.model.specs import KVSpec
from pagedkv.engine.model.storage import Storage
from pagedkv.errors import CheckpointError, PagedKVError

# transformers builds no mask for a name that has no mask function, so only the trace has one.
PAGED, TRACED = "pagedkv_paged", "pagedkv_traced"
AttentionInterface.register(PAGED, paged_attention)
AttentionInterface.register(TRACED, paged_attention)
AttentionMaskInterface.register(TRACED, traced_mask)

# Another type may act only on sequences that are longer than those of the start-up check.
LAYER_TYPES = (
    *("full_attention", "sliding_attention", "chunked_attention"),
    *("linear_attention", "conv", "mlp", "moe"),
)


class TransformersModel:
    """To the model, the tokens of all sequences in a step look like one long text."""

    # For what stored K and V are known by: its config.json, or else the object as it was given.
    origin: Settings | nn.Module
    storage: Storage | None = None  # of its fp8 weights

    def __init__(self, original: Any, generation_config: Settings) -> None:
        config = original.config.get_text_config()
        for kind in getattr(config, "layer_types", None) or ():
            if kind not in LAYER_TYPES:
                raise CheckpointError(f"it has layers of the type {kind!r}, which we lack")
        self.generation_config = generation_config
        self.device = original.device
        self.module = module = copies.copy_for_inference(original, TRACED)
        positions.fix_frequencies(module)
        take_over_query_scaling(module)
        latent.keep_latents(module)
        recurrent.pool_states(module)
        for each in module.modules():
            if hasattr(each, "warn_if_padding_and_no_attention_mask"):  # it would sync
                each.warn_if_padding_and_no_attention_mask = lambda *args, **kwargs: None
        with fused.recording_calls(module) as calls:
            traced = trace(module, self.device)
        copies.select_attention(module, PAGED)

        self.layer_specs = tuple(traced.specs)
        first = next(spec for spec in traced.specs if isinstance(spec, KVSpec))
        self.num_layers = len(traced.specs)
        self.num_heads, self.num_kv_heads = first.num_heads, first.num_kv_heads
        self.head_dim = first.head_dim
        self.vocab_size = traced.vocab_size
        self.max_model_len = positions.longest_sequence(config)
        if self.vocab_size > getattr(module.get_input_embeddings(), "num_embeddings", 2**63):
            raise CheckpointError("it has logits for tokens that it cannot embed")
        self._body = module.get_submodule(traced.body)
        self.has_experts = any(map(fused.look_like_experts, self._body.modules()))
        self._derive = fused.swap_layers(module, self._body, calls)
        # The model's own code scales and caps its logits: this copy of it skips only the body.
        skip = functools.partial(_skip_body, traced.body_output)
        self._head = copies.with_forward(module, traced.body, skip)

    def forward(self, token_ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        this = passes.EnginePass(self.layer_specs, positions, attend)
        this.derived |= self._derive()
        with passes.running(this):
            out = self._body(
                input_ids=token_ids[None], position_ids=positions[None], use_cache=False
            )
        this.finish()
        return out.last_hidden_state[0]

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return self._head(inputs_embeds=hidden[None], use_cache=False).logits[0]

    def find_sync(self) -> str | None:
        """What keeps the model out of CUDA graphs, if anything."""
        tokens = torch.arange(2, device=self.device)
        attend: Any = _NoAttend(self)
        return find_sync(
            lambda: self.compute_logits(self.forward(tokens, tokens, attend)), self.device
        )


def adapt(
    original: Any,
    generation_config: Settings,
    device: torch.device,
    dtype: torch.dtype,
    *,
    enforce_eager: bool,
    config_file: Settings | None = None,
    storage: Storage | None = None,
) -> TransformersModel:
    """Wrap `original`, which stays as it is, and check the result against its own forward pass."""
    name = type(original).__name__
    try:
        with progress.stage(f"Checking {name}"), torch.no_grad():
            model = TransformersModel(original, generation_config)
            model.origin = config_file or copies.copy_for_inference(original, "eager")
            model.storage = storage
            check_model(
                model,
                device,
                dtype,
                module=model.module,
                reference=own_forward(original),
            )
            if device.type == "cuda" and not enforce_eager and (sync := model.find_sync()):
                raise CheckpointError(
                    f"{sync}, which a CUDA graph cannot hold. Pass enforce_eager=True"
                )
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # a model that needs other inputs fails in its own way
        reason = error if isinstance(error, PagedKVError) else f"it raised {describe(error)}"
        raise CheckpointError(f"{name} is not supported: {reason}") from error
    return model


def own_forward(original: Any) -> Callable[[Tensor], Tensor]:
    """From one sequence's token ids to their logits, by the model's plainest code."""
    eager = copies.copy_for_inference(original, "eager")
    return lambda token_ids: eager(input_ids=token_ids[None], use_cache=False).logits[0]


def _skip_body(output: type, *_others: Any, inputs_embeds: Tensor, **_more: Any) -> Any:
    return output(last_hidden_state=inputs_embeds)


class _NoAttend:
    """Gives zeros, and does nothing that `find_sync` would take for the model's."""

    is_decode = False

    def __init__(self, model: TransformersModel) -> None:
        self._specs: Any = model.layer_specs
        self._layout = torch.zeros(2, dtype=torch.int32, device=model.device)

    def __call__(self, layer: int, q: Tensor, *_kv: Any, **_options: Any) -> Tensor:
        return q.new_zeros(*q.shape[:2], self._specs[layer].v_head_dim)

    def state(self, layer: int) -> passes.States:
        states = state_tensors(self._specs[layer], 1, self._layout.device)
        return states, self._layout[:1], self._layout
