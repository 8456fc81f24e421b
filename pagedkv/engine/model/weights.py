"""Lay out the decoder's weights, and fill them from safetensors files or from a seed."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from pagedkv.engine.layers import Linear, Norm
from pagedkv.engine.model.checkpoint import CONFIG, WeightFiles
from pagedkv.engine.model.config import DecoderConfig
from pagedkv.engine.model.decoder import LayerWeights, Weights
from pagedkv.engine.model.settings import warn
from pagedkv.engine.model.stored import StoredTensor, open_tensors
from pagedkv.errors import CheckpointError

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
FLOAT_FORMATS = ("F16", "BF16", "F32", "F64")


class Layout:
    """Empty weights, and in `parts` a view of them for each tensor name in a checkpoint."""

    def __init__(self, config: DecoderConfig, device: torch.device, dtype: torch.dtype) -> None:
        self._config, self._device, self._dtype = config, device, dtype
        self.parts: dict[str, Tensor] = {}
        vocab, hidden = config.vocab_size, config.hidden_size
        embedding = self._stack({EMBEDDING: vocab}, hidden)
        self.weights = Weights(
            embedding=embedding,
            layers=[self._layer(f"model.layers.{index}") for index in range(config.num_layers)],
            final_norm=self._norm("model.norm", hidden),
            head=Linear(
                embedding if config.tied_embeddings else self._stack({HEAD: vocab}, hidden)
            ),
        )

    def _layer(self, name: str) -> LayerWeights:
        config, attention, mlp = self._config, f"{name}.self_attn", f"{name}.mlp"
        hidden, inner, head_dim = config.hidden_size, config.intermediate_size, config.head_dim
        q_size, kv_size = config.num_heads * head_dim, config.num_kv_heads * head_dim
        qkv = {"q_proj": q_size, "k_proj": kv_size, "v_proj": kv_size}
        gate_up = {"gate_proj": inner, "up_proj": inner}
        return LayerWeights(
            attention_norm=self._norm(f"{name}.input_layernorm", hidden),
            qkv=self._linear(attention, qkv, hidden, config.qkv_bias),
            q_norm=self._norm(f"{attention}.q_norm", head_dim) if config.qk_norm else None,
            k_norm=self._norm(f"{attention}.k_norm", head_dim) if config.qk_norm else None,
            output=self._linear(attention, {"o_proj": hidden}, q_size, config.output_bias),
            mlp_norm=self._norm(f"{name}.post_attention_layernorm", hidden),
            gate_up=self._linear(mlp, gate_up, hidden, config.mlp_bias),
            down=self._linear(mlp, {"down_proj": hidden}, inner, config.mlp_bias),
        )

    def _norm(self, name: str, size: int) -> Norm:
        return Norm(self._stack({f"{name}.weight": size}), self._config.norm_eps)

    def _linear(self, prefix: str, outputs: dict[str, int], inputs: int, bias: bool) -> Linear:
        weights = {f"{prefix}.{name}.weight": size for name, size in outputs.items()}
        biases = {f"{prefix}.{name}.bias": size for name, size in outputs.items()}
        return Linear(self._stack(weights, inputs), self._stack(biases) if bias else None)

    def _stack(self, rows: dict[str, int], *row_shape: int) -> Tensor:
        """One tensor that holds the named ones end to end, so that one product serves them all."""
        sizes = list(rows.values())
        stack = torch.empty(sum(sizes), *row_shape, device=self._device, dtype=self._dtype)
        self.parts.update(zip(rows, stack.split_with_sizes(sizes), strict=True))
        return stack


def random_weights(
    config: DecoderConfig, device: torch.device, dtype: torch.dtype, generator: torch.Generator
) -> Weights:
    """Weights that keep activations near 1. They are drawn where `generator` lives."""
    layout = Layout(config, device, dtype)
    for name, part in layout.parts.items():
        if name.endswith("norm.weight"):
            part.fill_(1)
            continue
        noise = torch.empty(part.shape, device=generator.device, dtype=torch.float32)
        part.copy_(noise.normal_(std=part.shape[-1] ** -0.5, generator=generator))
    return layout.weights


def read_weights(
    config: DecoderConfig, device: torch.device, dtype: torch.dtype, files: WeightFiles
) -> Weights:
    """Check every name and shape in the files first, then copy them one tensor at a time."""
    folder = files.paths[0].parent
    with open_tensors(files) as stored:
        if config.tied_embeddings and HEAD in stored:
            stored.setdefault(EMBEDDING, stored[HEAD])  # a writer may keep either name
            config = _untie_if_head_differs(config, stored, folder)
        _check(Layout(config, torch.device("meta"), dtype).parts, stored, folder)
        layout = Layout(config, device, dtype)
        for name, part in layout.parts.items():
            part.copy_(stored[name].read())
    return layout.weights


def _untie_if_head_differs(
    config: DecoderConfig, stored: Mapping[str, StoredTensor], folder: Path
) -> DecoderConfig:
    """Fine-tuning can untie the head and leave the config as it was; the weights know better."""
    if stored[HEAD].equals(stored[EMBEDDING]):
        return config
    warn_of_untied(folder, HEAD, EMBEDDING)
    return dataclasses.replace(config, tied_embeddings=False)


def warn_of_untied(folder: Path, head: str, embedding: str) -> None:
    warn(
        f"{folder / CONFIG} sets tie_word_embeddings, but {head} differs from {embedding}. "
        "Both are used as they are stored"
    )


def _check(parts: Mapping[str, Tensor], stored: Mapping[str, StoredTensor], folder: Path) -> None:
    for name, part in parts.items():
        if name not in stored:
            raise CheckpointError(f"the weight {name} is missing from {folder}")
        tensor = stored[name]
        if tensor.format not in FLOAT_FORMATS:
            raise not_float(tensor)
        if tensor.shape != list(part.shape):
            raise CheckpointError(
                f"{tensor.path}: the weight {name} has shape {tensor.shape}, "
                f"but config.json implies {list(part.shape)}"
            )
    # Later layers and extra heads may go unused, but a bias or a norm inside a layer may not.
    used_layers = {_layer_of(name) for name in parts} - {None}
    for name in sorted(stored.keys() - parts.keys()):
        if _layer_of(name) in used_layers and not name.endswith("rotary_emb.inv_freq"):
            raise CheckpointError(f"{folder} has the weight {name}, which config.json does not use")


def not_float(tensor: StoredTensor) -> CheckpointError:
    return CheckpointError(
        f"{tensor.path}: the weight {tensor.name} is {tensor.format}, "
        "but only float weights are supported"
    )


def _layer_of(name: str) -> str | None:
    return name.split(".")[2] if name.startswith("model.layers.") else None
