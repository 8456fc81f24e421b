"""Mixtures of experts in our decoder. test_architectures.py has their plain logits."""

import json

import pytest
import torch

from bench.architectures.compare import ENGINE, TOLERANCE, compare
from pagedkv import LLM, SamplingParams
from pagedkv.engine.experts import ops, reference
from pagedkv.engine.graphs import Buckets
from pagedkv.engine.limits import Limits
from pagedkv.engine.model import load_model
from pagedkv.engine.model.decoder import Decoder
from pagedkv.engine.options import EngineOptions
from pagedkv.errors import CheckpointError
from tests.engine.layers.fp8 import error
from tests.engine.model.dense import TOKENS, dense_logits
from tests.engine.model.quantised import BLOCKS, edit_config, keep_fp8, quantise_folder

SMALL = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
SHARED = SMALL | {"shared_expert_intermediate_size": 16}
SLIDING = {"use_sliding_window": True, "sliding_window": 6}


@pytest.mark.parametrize(
    ("kind", "settings"), [("qwen3_moe", SMALL), ("qwen2_moe", SHARED | SLIDING)]
)
def test_the_engine_on_a_crowded_pool(save_checkpoint, tmp_path, device, kind, settings):
    model = save_checkpoint(kind, **settings).to(device)
    llm = LLM(
        tmp_path, device=device, model_impl="native", num_blocks=12, async_scheduling=True, **ENGINE
    )
    found = compare(llm, model)
    assert found.error < TOLERANCE
    assert found.num_preemptions


def test_the_engines_padding_wakes_no_expert(write_config, monkeypatch):
    def watch(x, choices, *others):
        awake.append((len(x), int((choices.experts >= 0).any(1).sum())))
        return expert_parts(x, choices, *others)

    def tokens():
        [output] = llm.generate(
            [[1, 2, 3]], SamplingParams(n=3, seed=0, max_tokens=2, ignore_eos=True)
        )
        return [each.token_ids for each in output.outputs]

    folder = write_config("qwen3_moe", num_hidden_layers=1, **SMALL)
    llm = LLM(folder, device="cpu", load_format="dummy", num_blocks=8)
    awake, expert_parts, expected = [], reference.expert_parts, tokens()
    runner = llm.llm_engine._runner
    runner._buckets = Buckets(runner._limits)  # as on a GPU
    monkeypatch.setattr(reference, "expert_parts", watch)
    assert tokens() == expected
    assert awake[0] == (32, 3)


@torch.no_grad()
@pytest.mark.parametrize("is_fp8", [False, True])
def test_logits_through_the_kernels(save_checkpoint, tmp_path, device, monkeypatch, is_fp8):
    fused = pytest.importorskip("pagedkv.engine.experts.fused")
    model = save_checkpoint("qwen2_moe", num_hidden_layers=1, hidden_size=24, **SHARED)
    if is_fp8:
        quantise_folder(
            tmp_path, model, BLOCKS, lambda name: "_proj" in name and "block", "weight_scale_inv"
        )
    expected = model(TOKENS[None]).logits[0]
    assert error(dense_logits(load_model(tmp_path, device="cpu")), expected) < 1e-5

    keep_fp8(monkeypatch)
    monkeypatch.setattr(ops, "implementation", lambda device: fused)
    loaded = load_model(tmp_path, device=device, dtype="float16" if is_fp8 else "float32")
    assert (loaded.model.weights.layers[0].mlp.routed.experts.down.scales is not None) == is_fp8
    for length in 1, 4:
        logits = dense_logits(loaded, TOKENS[:length])
        assert error(logits, expected[:length]) < (0.01 if is_fp8 else 1e-5)


def test_quantising_while_loading_spares_the_routers(write_config):
    folder = write_config("qwen2_moe", **SHARED)
    exact, rounded = (
        load_model(folder, device="cpu", load_format="dummy", quantization=name)
        .model.weights.layers[0]
        .mlp
        for name in (None, "fp8")
    )
    assert torch.equal(rounded.routed.router.weight, exact.routed.router.weight)
    assert torch.equal(rounded.gate.weight, exact.gate.weight)
    assert (
        0.01 < error(rounded.routed.experts.down.weight, exact.routed.experts.down.weight) < 2**-4
    )


def test_keys_that_transformers_fills_in_or_renames(save_checkpoint, tmp_path):
    save_checkpoint("qwen2_moe", num_hidden_layers=3, max_window_layers=2, **SHARED | SLIDING)
    edit_config(tmp_path, layer_types=None)
    assert [spec.window for spec in load_model(tmp_path).model.layer_specs] == [6, None, None]

    model = save_checkpoint("qwen3_moe", **SMALL)
    config = json.loads((tmp_path / "config.json").read_text())
    config.pop("num_local_experts", None)
    for counts in {"num_experts": 4}, {"num_experts": 9, "num_local_experts": 4}:
        (tmp_path / "config.json").write_text(json.dumps(config | counts))
        assert type(model.config).from_pretrained(tmp_path).num_experts == 4
        assert isinstance(load_model(tmp_path, model_impl="native").model, Decoder)


@pytest.mark.parametrize("lack", ["hidden_act", r"experts\.0\.gate_proj\.weight is missing"])
def test_what_our_decoder_lacks_runs_in_transformers_code(save_checkpoint, tmp_path, lack):
    if lack == "hidden_act":
        save_checkpoint("qwen3_moe", hidden_act="gelu", **SMALL)
    else:
        save_checkpoint("qwen3_moe", **SMALL).save_pretrained(tmp_path, save_original_format=False)
    for quantization in None, "fp8":
        with pytest.warns(RuntimeWarning, match=f"runs in transformers' code.*{lack}"):
            loaded = load_model(tmp_path, device="cpu", quantization=quantization)
        assert not isinstance(loaded.model, Decoder)
    with pytest.raises(CheckpointError, match=lack):
        load_model(tmp_path, model_impl="native")


def test_a_checkpoints_trusted_code_comes_first(write_config):
    folder = write_config("qwen3_moe", auto_map={"AutoConfig": "absent.Config"}, **SMALL)
    assert isinstance(load_model(folder, load_format="dummy").model, Decoder)
    with pytest.raises(CheckpointError, match="absent"):
        load_model(folder, load_format="dummy", trust_remote_code=True)


@pytest.mark.parametrize(
    "wrong", [{"num_experts_per_tok": 5}, {"mlp_only_layers": "0"}, {"decoder_sparse_step": 0}]
)
def test_a_wrong_key_is_named(write_config, wrong):
    with pytest.raises(CheckpointError, match=min(wrong)):
        load_model(write_config("qwen3_moe", **SMALL | wrong), model_impl="native")


@pytest.mark.parametrize(
    ("kind", "model_impl", "budget"),
    [
        ("qwen3_moe", "native", 8192),
        ("qwen3_moe", "transformers", 8192),
        ("qwen3", "transformers", 4096),
    ],
)
def test_experts_get_more_tokens_a_step_on_a_gpu(write_config, kind, model_impl, budget):
    folder = write_config(kind, head_dim=8, **SMALL)
    model = load_model(folder, device="cpu", load_format="dummy", model_impl=model_impl).model
    for device, expected in ("cuda", budget), ("cpu", 1024):
        limits = Limits.choose(EngineOptions(), torch.device(device), model)
        assert limits.max_num_batched_tokens == expected
