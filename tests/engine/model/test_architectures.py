"""The decoder against transformers, on checkpoints that transformers wrote."""

from contextlib import nullcontext

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from pagedkv.engine.layers import ops
from pagedkv.engine.model import load_model
from pagedkv.engine.model.config import ARCHITECTURES
from tests.engine.model.dense import TOKENS, dense_logits

SLIDING = {"use_sliding_window": True, "sliding_window": 4}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
SHARED = {"shared_expert_intermediate_size": 28}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 512,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
SPREAD_POSITIONS = torch.arange(len(TOKENS)) * 170


@torch.no_grad()
def reference_logits(model, positions=None):
    position_ids = None if positions is None else positions[None]
    mask = torch.ones(1, len(TOKENS))  # without one, a jump in positions starts a new sequence
    return model(TOKENS[None], mask, position_ids=position_ids).logits[0].float()


def assert_matches(folder, reference, device, positions=None, tolerance=1e-4):
    logits = dense_logits(load_model(folder, device=device, dtype="float32"), positions=positions)
    expected = reference_logits(reference, positions)
    torch.testing.assert_close(logits, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"num_key_value_heads": 6}),
        ("llama", {"tie_word_embeddings": True, "rms_norm_eps": 0.01}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 20}),
        ("mistral", {"sliding_window": 4}),
        ("mistral", {"sliding_window": None, "head_dim": 16}),
        ("qwen2", {"sliding_window": 4, "max_window_layers": 0}),
        ("qwen2", SLIDING | {"max_window_layers": 1}),
        ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
        ("qwen3", SLIDING | {"layer_types": ["sliding_attention", "full_attention"]}),
        ("qwen3", {"attention_bias": True, "head_dim": 16, "num_key_value_heads": 1}),
        ("qwen3_moe", EXPERTS | {"norm_topk_prob": True, "head_dim": 16}),
        ("qwen3_moe", EXPERTS | SLIDING | {"mlp_only_layers": [1], "attention_bias": True}),
        ("qwen3_moe", {"num_experts": 0}),
        ("qwen2_moe", EXPERTS | SHARED | SLIDING),
        ("qwen2_moe", EXPERTS | SHARED | {"decoder_sparse_step": 2, "qkv_bias": False}),
    ],
)
def test_logits_match(save_checkpoint, tmp_path, device, kind, settings):
    assert_matches(tmp_path, save_checkpoint(kind, **settings), device)


def test_logits_match_through_the_kernels(save_checkpoint, tmp_path, device, monkeypatch):
    fused = pytest.importorskip("pagedkv.engine.layers.fused")
    monkeypatch.setattr(ops, "implementation", lambda device: fused)
    expected = reference_logits(save_checkpoint("qwen3", head_dim=16, attention_bias=True))
    loaded = load_model(tmp_path, device=device, dtype="float32")
    for length in (1, 3):
        logits = dense_logits(loaded, TOKENS[:length])
        torch.testing.assert_close(logits, expected[:length], atol=1e-4, rtol=0)


def test_sharded_checkpoint(save_checkpoint, tmp_path, device):
    reference = save_checkpoint(max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 4
    assert_matches(tmp_path, reference, device)


@pytest.mark.parametrize("differs", [False, True])
def test_stored_head_beside_tied_embeddings(save_checkpoint, tmp_path, differs):
    expected = reference_logits(save_checkpoint(tie_word_embeddings=True))
    weights, factor = load_file(tmp_path / "model.safetensors"), 2 if differs else 1
    weights["lm_head.weight"] = factor * weights["model.embed_tokens.weight"]
    weights = {name: tensor.clone() for name, tensor in weights.items()}
    save_file(weights, tmp_path / "model.safetensors")

    with pytest.warns(RuntimeWarning, match="tie_word_embeddings") if differs else nullcontext():
        loaded = load_model(tmp_path, device="cpu")

    assert (loaded.model.weights.head.weight is loaded.model.weights.embedding) != differs
    torch.testing.assert_close(dense_logits(loaded), factor * expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("old_style", [False, True])
@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 2.0},
        {"rope_type": "dynamic", "factor": 2.0},
        LLAMA3,
        YARN,
        YARN | {"attention_factor": 0.8, "beta_fast": 8.0, "beta_slow": 2.0, "truncate": False},
        YARN | {"mscale": 2.0, "mscale_all_dim": 0.5},
    ],
)
def test_rope_variants(save_checkpoint, write_config, tmp_path, device, scaling, old_style):
    reference = save_checkpoint(head_dim=32, rope_parameters=scaling | {"rope_theta": 5e4})
    if old_style:
        scaling = {key.removeprefix("rope_"): value for key, value in scaling.items()}
        write_config(head_dim=32, rope_theta=5e4, rope_scaling=scaling)
    # The last bit of a frequency is worth 1e-4 of a radian at these positions.
    assert_matches(tmp_path, reference, device, SPREAD_POSITIONS, tolerance=5e-3)


@pytest.mark.parametrize(
    ("scaling", "max_model_len"),
    [
        (None, 4096),
        (LLAMA3, 4096),
        (YARN, 4096),
        (YARN | {"original_max_position_embeddings": 4096}, 16384),
        ({"type": "linear", "factor": 2}, 8192),
        ({"type": "dynamic", "factor": 2}, 4096),
    ],
)
def test_max_model_len(write_config, scaling, max_model_len):
    loaded = load_model(write_config(rope_scaling=scaling), load_format="dummy")
    assert loaded.model.max_model_len == max_model_len


def test_bfloat16_keeps_late_positions_apart(save_checkpoint, tmp_path, device):
    positions = torch.arange(4096 - len(TOKENS), 4096)
    reference = save_checkpoint()
    exact = reference_logits(reference, positions)
    rounded = type(reference).from_pretrained(tmp_path, dtype=torch.bfloat16)
    their_error = (reference_logits(rounded, positions) - exact).norm()

    loaded = load_model(tmp_path, device=device, dtype="bfloat16")

    assert (dense_logits(loaded, positions=positions) - exact).norm() < 2 * their_error


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_defaults_are_transformers_own(kind):
    import transformers

    sliding = {"use_sliding_window": True} if kind.startswith("qwen") else {}
    theirs = transformers.AutoConfig.for_model(kind, **sliding)
    defaults = ARCHITECTURES[kind].defaults
    assert defaults == {key: getattr(theirs, key) for key in defaults}


@pytest.mark.hub
def test_smollm2_from_the_hub():
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    loaded = load_model(name, device="cpu")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    text = "In  1969, <|im_end|>déjà vu 🙂\n\n  12345"
    own = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    assert loaded.tokenizer.encode(text) == own.encode(text).ids
    assert loaded.tokenizer.encode("Steps:\n\n1. Go") == [21831, 42, 1116, 33, 30, 2351]
    assert loaded.tokenizer.chat_template == tokenizer.chat_template
    assert loaded.eos_token_ids == (2,)
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    torch.testing.assert_close(dense_logits(loaded), reference_logits(reference), atol=1e-3, rtol=0)
