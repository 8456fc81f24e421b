"""Random requests have the same bits under random batches, budgets, pools and caches."""

import json
import random

import pytest
import torch

from bench.architectures.tiny import tiny_model
from bench.engine.equal_bits import Sizes, compare, draw_cases
from pagedkv import LLM
from pagedkv.engine.model import toy

SIZES = Sizes(40, 6, budgets=(23, 7), num_seqs=(3, 6), block_sizes=(8,), pool_lengths=1)
WINDOWS = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
EXPERTS = {
    "model_type": "qwen2_moe",
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 40,
}
DECODERS = {
    "bf16 and windows": (WINDOWS, {"dtype": "bfloat16"}),
    "fp16 and an fp8 cache": ({}, {"dtype": "float16", "kv_cache_dtype": "fp8"}),
    "fp8 weights": ({}, {"dtype": "bfloat16", "quantization": "fp8"}),
    "experts": (EXPERTS, {}),
}
ARCHITECTURES = ["gpt_oss", "deepseek_v3", "gemma4_text", "llama4_text", "gpt2"]


def differences(model, *, count=6, engines=1, seed=0, **options):
    rng = random.Random(seed)

    def start(**more):
        small = {"max_num_seqs": 8, "num_blocks": 64, "max_num_batched_tokens": 64, "block_size": 8}
        if more.get("kv_offloading_size"):
            more["kv_offloading_size"] = 0.002
        return LLM(model, **{"deterministic": True} | small | options | more)

    counts = compare(start, draw_cases(rng, count, 64, SIZES), rng, SIZES, engines)
    return counts.pop("differing"), counts.pop("scored_differently"), counts


def test_no_bit_differs():
    differing, scored_differently, seen = differences("toy", count=9)
    assert (differing, scored_differently) == (0, 0)
    assert all(seen.values()), seen


def test_bits_differ_with_the_mode_off():
    differing, scored_differently, _ = differences("toy", deterministic=False)
    assert differing > 0
    assert scored_differently > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", DECODERS)
def test_in_our_decoder(name, tmp_path):
    config, options = DECODERS[name]
    (tmp_path / "config.json").write_text(json.dumps(toy.CONFIG.values | config))
    options = options | {"load_format": "dummy", "model_impl": "native"}
    assert differences(tmp_path, engines=2, seed=1, **options)[:2] == (0, 0)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_in_transformers_code(model_type, device):
    assert differences(tiny_model(model_type).to(device), count=3, seed=2)[:2] == (0, 0)


@pytest.mark.slow
def test_with_threads_that_share_out_rows(tmp_path):
    wide = {"hidden_size": 1000, "intermediate_size": 1100, "num_attention_heads": 62}
    (tmp_path / "config.json").write_text(json.dumps(toy.CONFIG.values | wide))
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert differences(tmp_path, count=3, device="cpu", load_format="dummy")[:2] == (0, 0)
    finally:
        torch.set_num_threads(before)
