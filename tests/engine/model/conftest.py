import json

import pytest
import torch

SIZES = {
    "vocab_size": 96,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
}


@pytest.fixture
def save_checkpoint(tmp_path):
    """Have transformers write a small seeded model to `tmp_path`, and return that model."""
    import transformers

    def save(kind="llama", *, max_shard_size="1GB", **settings):
        config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        generator = torch.Generator().manual_seed(0)
        # transformers starts biases at 0 and norms at 1, which would hide a mix-up of either.
        for name, weight in model.named_parameters():
            mean, std = (1, 0.3) if "norm" in name else (0, 0.2)
            weight.data.normal_(mean, std, generator=generator)
        model.save_pretrained(tmp_path, max_shard_size=max_shard_size)
        return model.eval()

    return save


@pytest.fixture
def write_config(tmp_path):
    """Put only a config.json in `tmp_path`."""

    def write(kind="llama", **settings):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": kind} | SIZES | settings))
        return tmp_path

    return write
