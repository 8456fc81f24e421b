"""A tiny model of any architecture, with weights that make every part of it matter."""

import copy
import dataclasses
from typing import Any

import torch
import transformers

VOCAB_SIZE = 128
MAX_PARAMETERS = 30_000_000
NUM_LAYERS = 4
WINDOW = 8

# A config takes the values for the keys that it has, unless it has switched that feature off.
SIZES: dict[str, Any] = {
    key: value
    for keys, value in {
        "vocab_size vocab_size_per_layer_input unpadded_vocab_size": VOCAB_SIZE,
        "hidden_size d_model n_embd n_embed embed_dim emb_dim embedding_size embedding_dim": 64,
        "word_embed_proj_dim input_embedding_size output_embedding_size": 64,
        """intermediate_size ffn_dim ffn_hidden_size n_inner dff d_ff d_inner decoder_ffn_dim
        encoder_ffn_dim intermediate_size_mlp dense_intermediate_size
        prefix_dense_intermediate_size""": 48,
        """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        expert_ffn_hidden_size moe_shared_expert_intermediate_size expert_intermediate_size""": 32,
        "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers": NUM_LAYERS,
        """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads swa_num_attention_heads""": 4,
        "num_key_value_heads swa_num_key_value_heads": 2,
        "head_dim kv_channels swa_head_dim v_head_dim": 16,
        "qk_rope_head_dim rotary_dim": 8,
        "qk_nope_head_dim kv_lora_rank q_lora_rank": 24,
        "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num": 4,
        "num_experts_per_tok moe_topk moe_k top_k_experts": 2,
        "n_group topk_group first_k_dense_replace num_dense_layers": 1,
        "sliding_window sliding_window_size attention_chunk_size floor_scale": WINDOW,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 12,
        "hidden_size_per_layer_input laurel_rank": 8,
        "mamba_n_heads mamba_num_heads n_mamba_heads": 8,
        "mamba_d_head mamba_head_dim mamba_headdim mamba_chunk_size chunk_size": 16,
        "mamba_d_state ssm_state_size state_size": 8,
        "mamba_d_ssm": 128,
        "lru_width": 64,
        "depth": 1,
        "pad_token_id": 0,
        "bos_token_id decoder_start_token_id": 1,
        "eos_token_id": 2,
        "attn_logit_softcapping final_logit_softcapping logits_scaling": 2.0,
        "query_pre_attn_scalar": 8,
    }.items()
    for key in keys.split()
}
# What an architecture needs besides, to be built or to use all its kinds of layer.
_GEMMA_4 = {
    "num_kv_shared_layers": 2,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "final_logit_softcapping": 2.0,
}
_EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
_INDEXER = {f"indexer_{key}": 2 for key in ("n_heads", "budget", "compress_ratio")}
SPECIAL: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "blt_local_decoder": {"hidden_size_global": 64},
    "blt_local_encoder": {"hidden_size_global": 64},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [3, 3, 2],
            }
        },
        "logit_scale": 0.5,
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 2.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64, "moe_num_experts": 4},
    },
    "deepseek_v2": _EXPERTS,
    "dots1": _EXPERTS | {"max_window_layers": 2},
    "dots3_note_text": {
        "layer_types": ["indexed_attention", "sliding_attention"] * 2,
        "shared_experts_intermediate_size": 32,
        "per_layer_config": {},
    },
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "gemma4_text": _GEMMA_4,
    "gemma4_unified_text": _GEMMA_4,
    "gemma4_unified_vision": {"mm_embed_dim": 64, "output_proj_dims": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "ministral": {"head_dim": 16},
    "qwen4_exp_text": _INDEXER | {"indexer_kv_heads": 1, "indexer_head_dim": 16},
    "recurrent_gemma": {"attention_window_size": WINDOW},
    "reformer": {"axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_model(model_type: str, **settings: Any) -> Any:
    """In float32 and `eval()` mode, with eager attention."""
    config = tiny_config(transformers.CONFIG_MAPPING[model_type], **settings)
    return build(transformers.AutoModelForCausalLM, config)


def build(auto_class: Any, config: Any) -> Any:
    with torch.device("meta"):
        size = auto_class.from_config(copy.deepcopy(config)).num_parameters()
    if size > MAX_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = auto_class.from_config(config, attn_implementation="eager", dtype=torch.float32)
    sharpen(model)
    return model.eval()


def tiny_config(config_class: Any, **settings: Any) -> Any:
    defaults = {field.name: _default(field) for field in dataclasses.fields(config_class)}
    values = {key: SIZES[key] for key in SIZES if defaults.get(key) not in (None, 0)}
    for key in ("num_key_value_heads", "pad_token_id", "sliding_window"):
        if key in defaults and key not in values:
            values[key] = SIZES[key]
    if "kv_lora_rank" in values:
        values["num_key_value_heads"] = SIZES["num_attention_heads"]
        values.pop("head_dim", None)
    for key, value in {"is_decoder": True, "use_sliding_window": True}.items():
        if key in defaults:
            values[key] = value
    special = copy.deepcopy(SPECIAL.get(config_class.model_type, {}))
    if "layer_types" in defaults and "layer_types" not in special:
        kinds = list(dict.fromkeys(config_class().layer_types or ()))
        if 1 < len(kinds) <= NUM_LAYERS:  # a few layers of the usual pattern might all be alike
            values["layer_types"] = (kinds * NUM_LAYERS)[:NUM_LAYERS]
    for key, part in config_class.sub_configs.items():
        if part is transformers.AutoConfig:
            part = type(getattr(config_class(), key))
        if part is not type(None):
            values[key] = tiny_config(part, **settings.pop(key, {})).to_dict()
    return config_class(**values | special | settings)


@torch.no_grad()
def sharpen(model: Any) -> None:
    """transformers starts with small weights, and zeros for biases and sinks. Those hide errors."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if not weight.is_floating_point():
            continue
        noise = torch.randn(weight.shape, generator=generator)
        if name.endswith("A_log"):
            weight.copy_(noise * 0.5 - 2)  # a slow decay, so that the state lasts
        elif name.endswith("sinks"):
            weight.copy_(noise + 1)
        elif weight.ndim < 2 or "norm" in name:
            weight.add_(noise * 0.2 * weight.where(weight != 0, 1))
        else:
            weight.copy_(noise * weight.shape[-1] ** -0.5)
    for module in model.modules():  # training leaves this row at zero, and loading may zero it
        if isinstance(module, torch.nn.Embedding) and module.padding_idx is not None:
            module.weight[module.padding_idx] = 0


def _default(field: dataclasses.Field) -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return None if field.default is dataclasses.MISSING else field.default
