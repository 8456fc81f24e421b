"""What config.json says about a decoder.

It is read here and not by transformers, whose import takes seconds that a model without a
tokenizer need not spend. Tests hold the defaults to transformers' own.
"""

import dataclasses
from typing import Any, NamedTuple

import torch

from pagedkv.engine.model.checkpoint import WEIGHTS, WEIGHTS_INDEX
from pagedkv.engine.model.expert_config import ExpertConfig, read_experts
from pagedkv.engine.model.rotary import Rotary, read_rotary
from pagedkv.engine.model.schemes import Scheme, read_scheme
from pagedkv.engine.model.settings import Settings, warn
from pagedkv.errors import CheckpointError

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
DTYPE_NAMES = DTYPES | {"float": torch.float32, "half": torch.float16}


class Architecture(NamedTuple):
    class_name: str
    defaults: dict[str, Any]  # for keys that config.json leaves out


_QWEN_DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
}
ARCHITECTURES = {
    "llama": Architecture("LlamaForCausalLM", {"max_position_embeddings": 2048, "eos_token_id": 2}),
    "mistral": Architecture(
        "MistralForCausalLM",
        {
            "max_position_embeddings": 131072,
            "num_key_value_heads": 8,
            "sliding_window": 4096,
            "eos_token_id": 2,
        },
    ),
    "qwen2": Architecture("Qwen2ForCausalLM", _QWEN_DEFAULTS),
    "qwen3": Architecture("Qwen3ForCausalLM", _QWEN_DEFAULTS | {"head_dim": 128}),
    "qwen2_moe": Architecture(
        "Qwen2MoeForCausalLM",
        _QWEN_DEFAULTS
        | {
            "num_key_value_heads": 16,
            "num_experts": 60,
            "num_experts_per_tok": 4,
            "moe_intermediate_size": 1408,
            "shared_expert_intermediate_size": 5632,
        },
    ),
    "qwen3_moe": Architecture(
        "Qwen3MoeForCausalLM",
        _QWEN_DEFAULTS
        | {
            "num_key_value_heads": 4,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
        },
    ),
}
MIXTURES = ("qwen2_moe", "qwen3_moe")


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """Everything in which the supported architectures differ."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    rotary: Rotary
    windows: tuple[int | None, ...]  # one for each layer
    qk_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    tied_embeddings: bool
    dtype: torch.dtype
    eos_token_ids: list[int]
    experts: ExpertConfig | None
    scheme: Scheme | None  # of fp8 weights


def read_config(given: Settings, *, quantization: str | None = None) -> DecoderConfig:
    """Check a config.json, and refuse by name whatever the decoder would get wrong."""
    kind = _model_type(given)
    config = Settings(ARCHITECTURES[kind].defaults | given.values, given.source)
    _refuse_unsupported(config)
    hidden_size, num_heads = config.count("hidden_size"), config.count("num_attention_heads")
    num_kv_heads = config.count("num_key_value_heads", num_heads)
    if num_heads % num_kv_heads:
        raise config.wrong("num_attention_heads", f"a multiple of the {num_kv_heads} KV heads")
    head_dim = config.count("head_dim", hidden_size // num_heads)
    if head_dim % 2:
        raise CheckpointError(f"{config.source}: head_dim must be even, but is {head_dim}")
    num_layers = config.count("num_hidden_layers")
    attention_bias = kind in ("llama", "qwen3", "qwen3_moe") and config.flag("attention_bias")
    qkv_bias = config.flag("qkv_bias", True) if kind == "qwen2_moe" else kind == "qwen2"
    experts = None
    if kind in MIXTURES:
        experts = read_experts(config, num_layers, has_shared=kind == "qwen2_moe")
    return DecoderConfig(
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=config.count("intermediate_size"),
        num_layers=num_layers,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        norm_eps=config.number("rms_norm_eps", 1e-6),
        rotary=read_rotary(config, head_dim),
        windows=_windows(kind, config, num_layers),
        qk_norm=kind in ("qwen3", "qwen3_moe"),
        qkv_bias=attention_bias or qkv_bias,
        output_bias=attention_bias,
        mlp_bias=kind == "llama" and config.flag("mlp_bias"),
        tied_embeddings=config.flag("tie_word_embeddings"),
        dtype=stored_dtype(config),
        eos_token_ids=config.token_ids("eos_token_id"),
        experts=experts,
        scheme=read_scheme(config) or (Scheme() if quantization else None),
    )


def stored_dtype(config: Settings) -> torch.dtype:
    key = "torch_dtype" if config.get("dtype") is None else "dtype"
    name = str(config.get(key, "auto")).removeprefix("torch.")
    if name not in (*DTYPE_NAMES, "auto"):
        warn(f"{config.source}: {key} is {name!r}, not {', '.join(DTYPES)}; it counts as bfloat16")
    return DTYPE_NAMES.get(name, torch.bfloat16)


def has_decoder(config: Settings) -> bool:
    """Whether the config names one of our architectures."""
    ours = ARCHITECTURES.get(str(config.get("model_type")))
    # The first Llama checkpoints spell their class LLaMAForCausalLM.
    names = [name.lower() for name in class_names(config)]
    return ours is not None and (not names or ours.class_name.lower() in names)


def is_plain_mixture(config: Settings) -> bool:
    """Whether it is one of our mixtures of experts, in a form that transformers' code takes too."""
    return config.get("model_type") in MIXTURES and not config.get("quantization_config")


def class_names(config: Settings) -> list[str]:
    classes = config.get("architectures", [])
    if not isinstance(classes, list):
        raise config.wrong("architectures", "a list")
    return [str(name) for name in classes]


def with_text_part(config: Settings) -> tuple[Settings, Settings]:
    """A multimodal config may hold a key in either place."""
    return config, config.section("text_config")


def refuse_quantised(config: Settings) -> None:
    for each in with_text_part(config):
        if each.get("quantization_config"):
            method = each.section("quantization_config").get("quant_method")
            raise CheckpointError(
                f"{each.source} has a quantization_config (quant_method {method!r}), but a "
                "quantised model object is not supported. An fp8 or MXFP4 checkpoint is"
            )


def refuse_other_files(config: Settings) -> None:
    if config.get("transformers_weights", WEIGHTS) not in (WEIGHTS, WEIGHTS_INDEX):
        raise config.wrong("transformers_weights", f"{WEIGHTS} or {WEIGHTS_INDEX}")


def _refuse_unsupported(config: Settings) -> None:
    """Keys with which transformers would run another model than ours."""
    refuse_other_files(config)
    if config.get("per_layer_config"):
        raise config.wrong("per_layer_config", "empty")
    if not config.flag("is_causal", True):
        raise config.wrong("is_causal", "true")
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise config.wrong("hidden_act", "silu")


def _model_type(config: Settings) -> str:
    kind, classes = str(config.get("model_type")), class_names(config)
    if has_decoder(config):
        return kind
    supported = ", ".join(architecture.class_name for architecture in ARCHITECTURES.values())
    raise CheckpointError(
        f"the architecture {classes[0] if classes else kind} (model_type {kind}) has no native "
        f"decoder; there is one for {supported}"
    )


def _windows(kind: str, config: Settings, num_layers: int) -> tuple[int | None, ...]:
    slides = kind == "mistral" or (kind != "llama" and config.flag("use_sliding_window"))
    if not slides or config.get("sliding_window") is None:
        return (None,) * num_layers
    window = config.count("sliding_window")
    layer_types = config.get("layer_types")
    if kind == "qwen3_moe":
        return (window,) * num_layers
    if kind == "qwen2_moe" and layer_types is None:
        sliding = range(0, config.count("max_window_layers", 28, least=0), 2)
        return tuple(window if layer in sliding else None for layer in range(num_layers))
    if layer_types is None:
        first = 0 if kind == "mistral" else config.count("max_window_layers", 28, least=0)
        return tuple(window if layer >= first else None for layer in range(num_layers))
    known = ("full_attention", "sliding_attention")
    one_per_layer = isinstance(layer_types, list) and len(layer_types) == num_layers
    if not one_per_layer or any(name not in known for name in layer_types):
        raise config.wrong("layer_types", f"{' or '.join(known)} for each of {num_layers} layers")
    return tuple(window if name == "sliding_attention" else None for name in layer_types)
