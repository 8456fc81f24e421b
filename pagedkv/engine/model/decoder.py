"""One decoder for every supported architecture."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pagedkv.engine import layers
from pagedkv.engine.layers import FeedForward, Norm, Projection, Rope
from pagedkv.engine.model.config import DecoderConfig
from pagedkv.engine.model.protocols import Attend
from pagedkv.engine.model.settings import Settings
from pagedkv.engine.model.specs import KVSpec
from pagedkv.engine.model.storage import Storage


class LayerWeights(NamedTuple):
    attention_norm: Norm
    qkv: Projection
    q_norm: Norm | None
    k_norm: Norm | None
    output: Projection
    mlp_norm: Norm
    mlp: FeedForward
    kv_scales: tuple[float, float] | None = None  # for an fp8 cache


class Weights(NamedTuple):
    embedding: Tensor
    layers: list[LayerWeights]
    final_norm: Norm
    head: Projection
    storage: Storage  # knows them all by their names in a checkpoint


class Decoder:
    """A pre-norm transformer with rotary positions, grouped queries and a gated MLP."""

    def __init__(
        self, config: DecoderConfig, weights: Weights, generation_config: Settings | None = None
    ) -> None:
        self.num_layers = config.num_layers
        self.num_heads = config.num_heads
        self.num_kv_heads = config.num_kv_heads
        self.head_dim = config.head_dim
        self.vocab_size = config.vocab_size
        self.max_model_len = config.rotary.num_positions
        self.has_experts = config.experts is not None
        self.config, self.weights = config, weights
        self.generation_config = generation_config
        sizes = config.num_heads, config.num_kv_heads, config.head_dim
        scales = (layer.kv_scales or (None, None) for layer in weights.layers)
        self.layer_specs = [
            KVSpec(*sizes, window=window, k_scale=k_scale, v_scale=v_scale)
            for window, (k_scale, v_scale) in zip(config.windows, scales, strict=True)
        ]
        frequencies = config.rotary.frequencies.to(weights.embedding.device)
        self._rotary = config.rotary._replace(frequencies=frequencies)

    def forward(self, token_ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        cos, sin = self._rotary.cos_sin(positions)
        slots = getattr(attend, "slots", None)  # only the engine's steps have padding
        # Each block leaves an update, which the next block's norm adds to the residual stream.
        update = self._embed(token_ids)[None]
        residual = torch.zeros_like(update[0])
        for index, layer in enumerate(self.weights.layers):
            qkv, residual = layer.qkv.after_norm(update, residual, layer.attention_norm)
            q, k, v = self._split_heads(qkv)
            rope = Rope(cos, sin, layer.q_norm, layer.k_norm)
            attended = attend(index, q, k, v, rope=rope, window=self.layer_specs[index].window)
            update = layer.output.parts(attended.flatten(1))
            update, residual = layer.mlp(update, residual, layer.mlp_norm, slots)
        hidden, _ = layers.add_rms_norm(update, residual, self.weights.final_norm)
        return hidden

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return self.weights.head(hidden)

    def _embed(self, token_ids: Tensor) -> Tensor:
        return functional.embedding(token_ids, self.weights.embedding)

    def _split_heads(self, qkv: Tensor) -> tuple[Tensor, ...]:
        counts = [self.num_heads, self.num_kv_heads, self.num_kv_heads]
        return qkv.view(len(qkv), sum(counts), self.head_dim).split_with_sizes(counts, dim=1)
