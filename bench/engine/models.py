"""Folders from which the benchmark's models load with random weights, and no network."""

import itertools
import json
import string
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_COMMON = {
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "dtype": "bfloat16",
    "transformers_version": "5.0.0",  # without it, the tokenizer is taken for a faulty Mistral one
}
_QWEN3 = _COMMON | {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "rope_theta": 1_000_000,
}
# vLLM knows Qwen3.5 only as a multimodal model. Neither engine runs its image tower.
_QWEN3_5 = {
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "model_type": "qwen3_5",
    "dtype": "bfloat16",
    "transformers_version": "5.0.0",
    "tie_word_embeddings": False,
    "vision_config": {"out_hidden_size": 4096},
    "text_config": _COMMON
    | {
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "num_hidden_layers": 32,
        "layer_types": [*["linear_attention"] * 3, "full_attention"] * 8,
        "hidden_size": 4096,
        "intermediate_size": 12_288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "attn_output_gate": True,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "mamba_ssm_dtype": "float32",
        "max_position_embeddings": 262_144,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10_000_000,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
    },
}
_DEEPSEEK_V2 = _COMMON | {
    "architectures": ["DeepseekV2ForCausalLM"],
    "model_type": "deepseek_v2",
    "vocab_size": 102_400,
    "tie_word_embeddings": False,
    "num_hidden_layers": 27,
    "hidden_size": 2048,
    "intermediate_size": 10_944,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "greedy",
    "scoring_func": "softmax",
    "norm_topk_prob": False,
    "routed_scaling_factor": 1.0,
    "max_position_embeddings": 163_840,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 10_000.0,
        "factor": 40.0,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "mscale": 0.707,
        "mscale_all_dim": 0.707,
    },
}


def _qwen3(layers: int, width: int, heads: int, mlp: int, **others: Any) -> dict[str, Any]:
    sizes = {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "intermediate_size": mlp,
    }
    return _QWEN3 | sizes | others


_QWEN3_8B = _qwen3(36, 4096, 32, 12_288, tie_word_embeddings=False)
CONFIGS = {
    "Qwen3-0.6B": _qwen3(28, 1024, 16, 3072, tie_word_embeddings=True),
    "Qwen3-8B": _QWEN3_8B,
    "Qwen3-8B-fp8": _QWEN3_8B,
    "Qwen3-30B-A3B": _qwen3(
        48,
        2048,
        32,
        6144,
        architectures=["Qwen3MoeForCausalLM"],
        model_type="qwen3_moe",
        tie_word_embeddings=False,
        num_key_value_heads=4,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
    ),
    "Qwen3.5-9B": _QWEN3_5,
    "DeepSeek-V2-Lite": _DEEPSEEK_V2,
    # For trying the benchmark itself.
    "tiny": _qwen3(
        1,
        32,
        2,
        64,
        tie_word_embeddings=True,
        vocab_size=10_240,
        num_key_value_heads=1,
        head_dim=16,
    ),
}


def options(name: str) -> dict[str, Any]:
    """Those that belong to the model, in both engines."""
    return {"quantization": "fp8"} if name.endswith("-fp8") else {}


def peer_options(name: str) -> dict[str, Any]:
    if has_decoder(name):
        loader = "bench.engine.peer_loader.InWorker"
        return options(name) | {"load_format": "drawn", "worker_extension_cls": loader}
    # To run text alone, and without FlashInfer, which compiles this kernel on the spot.
    hybrid = {"language_model_only": True, "gdn_prefill_backend": "triton"}
    return hybrid if name == "Qwen3.5-9B" else {}


def has_floor(name: str) -> bool:
    """Whether it is dense and in bf16, as `workloads.floor_seconds` assumes."""
    return CONFIGS[name]["model_type"] == "qwen3" and not options(name)


def has_decoder(name: str) -> bool:
    """Whether pagedkv runs it in its own decoder, and not in transformers' code."""
    return CONFIGS[name]["model_type"] in ("qwen3", "qwen3_moe")


def write_folder(name: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    text = CONFIGS[name].get("text_config", CONFIGS[name])
    _tokenizer(text["vocab_size"]).save(str(folder / "tokenizer.json"))


def _tokenizer(size: int) -> Tokenizer:
    """A byte-level BPE as large as the real one, so that loading and decoding cost as much."""
    symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = (
        space + "".join(letters)
        for length in itertools.count(1)
        for letters in itertools.product(string.ascii_lowercase, repeat=length)
        for space in ("", "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}")
    )
    merged = list(itertools.islice((word for word in words if len(word) > 1), size - len(symbols)))
    vocabulary = {token: index for index, token in enumerate(symbols + merged)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [(word[:-1], word[-1]) for word in merged]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
