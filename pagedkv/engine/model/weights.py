"""Lay out the decoder's weights, and fill them from safetensors files or from a seed."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from pagedkv.engine import progress
from pagedkv.engine.layers import FeedForward, Linear, Norm, Projection
from pagedkv.engine.model.checkpoint import CONFIG, WeightFiles
from pagedkv.engine.model.config import DecoderConfig
from pagedkv.engine.model.decoder import LayerWeights, Weights
from pagedkv.engine.model.kv_scales import is_attention_scale, read_kv_scales
from pagedkv.engine.model.settings import warn
from pagedkv.engine.model.storage import FLOAT_FORMATS, Rows, Storage, Stored, not_float
from pagedkv.engine.model.stored import open_tensors
from pagedkv.errors import CheckpointError

if TYPE_CHECKING:
    from pagedkv.engine.model.shard import Shard

__all__ = ["FLOAT_FORMATS", "not_float", "random_weights", "read_weights", "warn_of_untied"]

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
_STACKED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class Layout:
    """Empty weights, whose parts `storage` knows by name."""

    def __init__(self, config: DecoderConfig, storage: Storage) -> None:
        self._config, self._storage = config, storage
        vocab, hidden = config.vocab_size, config.hidden_size
        embedding = storage.stack({EMBEDDING: vocab}, hidden)
        tied = config.tied_embeddings
        self.weights = Weights(
            embedding=embedding,
            layers=[self._layer(index) for index in range(config.num_layers)],
            final_norm=self._norm("model.norm", hidden),
            head=Linear(embedding) if tied else storage.linear({"lm_head": vocab}, hidden),
            storage=storage,
        )

    def _layer(self, index: int) -> LayerWeights:
        config, name = self._config, f"model.layers.{index}"
        attention, hidden, head_dim = f"{name}.self_attn", config.hidden_size, config.head_dim
        q_size, kv_size = config.num_heads * head_dim, config.num_kv_heads * head_dim
        qkv = {"q_proj": q_size, "k_proj": kv_size, "v_proj": kv_size}
        return LayerWeights(
            attention_norm=self._norm(f"{name}.input_layernorm", hidden),
            qkv=self._linear(attention, qkv, hidden, config.qkv_bias),
            q_norm=self._norm(f"{attention}.q_norm", head_dim) if config.qk_norm else None,
            k_norm=self._norm(f"{attention}.k_norm", head_dim) if config.qk_norm else None,
            output=self._linear(attention, {"o_proj": hidden}, q_size, config.output_bias),
            mlp_norm=self._norm(f"{name}.post_attention_layernorm", hidden),
            mlp=self._feed_forward(f"{name}.mlp", index),
        )

    def _feed_forward(self, name: str, index: int) -> FeedForward:
        sizes, hidden, storage = self._config.experts, self._config.hidden_size, self._storage
        if sizes is None or index not in sizes.layers:
            return self._mlp(name, self._config.intermediate_size)
        from pagedkv.engine.experts import Experts, Mixture, Routing, WithSharedExpert

        each = [f"{name}.experts.{expert}" for expert in range(sizes.num_experts)]
        gate_up = [f"{expert}.{part}" for expert in each for part in ("gate_proj", "up_proj")]
        routed = Mixture(
            storage.linear({f"{name}.gate": sizes.num_experts}, hidden),
            Routing(sizes.num_choices, sizes.normalises),
            Experts(
                sizes.num_experts,
                storage.matrix(dict.fromkeys(gate_up, sizes.inner_size), hidden),
                storage.matrix(
                    {f"{expert}.down_proj": hidden for expert in each}, sizes.inner_size
                ),
            ),
        )
        if sizes.shared_inner_size is None:
            return routed
        shared = self._mlp(f"{name}.shared_expert", sizes.shared_inner_size)
        return WithSharedExpert(
            routed, shared, storage.linear({f"{name}.shared_expert_gate": 1}, hidden)
        )

    def _mlp(self, name: str, inner: int) -> FeedForward:
        hidden, bias = self._config.hidden_size, self._config.mlp_bias
        gate_up = self._linear(name, {"gate_proj": inner, "up_proj": inner}, hidden, bias)
        return self._storage.mlp(gate_up, self._linear(name, {"down_proj": hidden}, inner, bias))

    def _norm(self, name: str, size: int) -> Norm:
        return Norm(self._storage.stack({f"{name}.weight": size}), self._config.norm_eps)

    def _linear(self, prefix: str, outputs: Rows, inputs: int, bias: bool) -> Projection:
        modules = {f"{prefix}.{name}": size for name, size in outputs.items()}
        return self._storage.linear(modules, inputs, bias=bias)


def unstack_experts(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """A tensor under a checkpoint's names, if it is one in which transformers holds all experts."""
    module, _, last = name.rpartition(".")
    parts = _STACKED.get(last) if module.endswith(".experts") and tensor.ndim == 3 else None
    if parts is None:
        yield name, tensor
        return
    for expert, rows in enumerate(tensor):
        for part, values in zip(parts, rows.tensor_split(len(parts)), strict=True):
            yield f"{module}.{expert}.{part}.weight", values


def random_weights(
    config: DecoderConfig,
    device: torch.device,
    dtype: torch.dtype,
    generator: torch.Generator,
    *,
    shard: "Shard | None" = None,
) -> Weights:
    """Weights that keep activations near 1. They are drawn where `generator` lives."""
    storage = whole = _storage(config, device, dtype, None)
    weights = Layout(shard.config(config) if shard else config, storage).weights
    if shard:  # all is drawn, so that the model does not depend on the number of ranks
        Layout(config, whole := Storage(torch.device("meta"), dtype))
    for name, part in storage.parts.items():
        if name.endswith("norm.weight"):
            part.fill_(1)
            continue
        noise = torch.empty(whole.parts[name].shape, device=generator.device, dtype=torch.float32)
        noise.normal_(std=noise.shape[-1] ** -0.5, generator=generator)
        storage.fill(name, shard.values(config, name, noise) if shard else noise)
    return weights


def read_weights(
    config: DecoderConfig,
    device: torch.device,
    dtype: torch.dtype,
    files: WeightFiles,
    *,
    shard: "Shard | None" = None,
) -> Weights:
    """Check every name and shape in the files first, then copy them one tensor at a time."""
    folder = files.paths[0].parent
    with open_tensors(files) as stored:
        if config.tied_embeddings and HEAD in stored:
            stored.setdefault(EMBEDDING, stored[HEAD])  # a writer may keep either name
            config = _untie_if_head_differs(config, stored, folder)
        _check(config, _storage(config, torch.device("meta"), dtype, stored), stored, folder)
        attentions = (f"model.layers.{index}.self_attn" for index in range(config.num_layers))
        kv_scales = [read_kv_scales(stored, attention) for attention in attentions]
        own = shard.stored(config, stored) if shard else stored
        storage = _storage(config, device, dtype, own)
        weights = Layout(shard.config(config) if shard else config, storage).weights
        for name in progress.counted("Loading weights", storage.parts):
            storage.read(name, own)
    pairs = zip(weights.layers, kv_scales, strict=True)
    return weights._replace(layers=[layer._replace(kv_scales=scales) for layer, scales in pairs])


def _storage(
    config: DecoderConfig, device: torch.device, dtype: torch.dtype, stored: Stored | None
) -> Storage:
    if config.scheme is None:
        return Storage(device, dtype)
    from pagedkv.engine.model.fp8_storage import Fp8Storage

    return Fp8Storage(device, dtype, config.scheme, stored)


def _untie_if_head_differs(config: DecoderConfig, stored: Stored, folder: Path) -> DecoderConfig:
    """Fine-tuning can untie the head and leave the config as it was; the weights know better."""
    head, embedding = stored[HEAD], stored[EMBEDDING]
    if head is embedding or (head.format in FLOAT_FORMATS and head.equals(embedding)):
        return config
    warn_of_untied(folder, HEAD, EMBEDDING)
    return dataclasses.replace(config, tied_embeddings=False)


def warn_of_untied(folder: Path, head: str, embedding: str) -> None:
    warn(
        f"{folder / CONFIG} sets tie_word_embeddings, but {head} differs from {embedding}. "
        "Both are used as they are stored"
    )


def _check(config: DecoderConfig, storage: Storage, stored: Stored, folder: Path) -> None:
    if EMBEDDING not in stored and EMBEDDING.removeprefix("model.") in stored:
        raise CheckpointError(
            f"{folder} names its weights without 'model.', which needs model_impl='transformers'"
        )
    Layout(config, storage)
    used = {each for name in storage.parts for each in storage.check(name, stored, folder)}
    # Later layers and extra heads may go unused, but a bias or a norm inside a layer may not.
    used_layers = {_layer_of(name) for name in used} - {None}
    for name in sorted(stored.keys() - used):
        is_optional = name.endswith("rotary_emb.inv_freq") or is_attention_scale(name)
        if _layer_of(name) in used_layers and not is_optional:
            raise CheckpointError(f"{folder} has the weight {name}, which config.json does not use")


def _layer_of(name: str) -> str | None:
    return name.split(".")[2] if name.startswith("model.layers.") else None
