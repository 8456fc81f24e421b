"""The parts of a model give the logits of the whole, on every rank."""

import copy
import types

import pytest
import torch
import transformers

from bench.architectures.tiny import tiny_model
from pagedkv.engine.model import load_model
from pagedkv.engine.model.check.dense import DenseRunner, Piece
from pagedkv.engine.model.checkpoint import Checkpoint
from pagedkv.engine.model.from_transformers import Pretrained
from pagedkv.engine.quantization.scales import values_of
from pagedkv.engine.ranks.sharding import modules
from pagedkv.engine.ranks.sharding.experts import narrow
from pagedkv.engine.ranks.sharding.part import Part
from pagedkv.errors import CheckpointError, InvalidArgumentError
from tests.engine.model import quantised
from tests.engine.ranks.threads import on_each_rank

CPU = torch.device("cpu")
TOKENS = [3, 94, 0, 47, 48, 17, 63, 64, 31, 32, 80, 5]
EIGHT_HEADS = {"num_attention_heads": 8, "hidden_size": 64, "vocab_size": 101}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 40}


def logits_of(model, tokens=TOKENS):
    return DenseRunner(model, CPU).step([Piece(0, 0, tokens)])[0]


def assert_parts_match(size, folder, tolerance=1e-4, **options):
    def run(ranks):
        model = load_model(folder, device="cpu", shard=Part(ranks), **options).model
        return logits_of(model, TOKENS if ranks.rank == 0 else [1] * len(TOKENS))

    expected = logits_of(load_model(folder, device="cpu", **options).model)
    for found in on_each_rank(size, run):
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


def part(folder, rank, size, **options):
    """Loaded, but with nobody to talk to."""
    ranks = types.SimpleNamespace(rank=rank, size=size)
    return load_model(folder, device="cpu", shard=Part(ranks), **options).model


@pytest.mark.parametrize(
    ("size", "kind", "settings"),
    [
        (2, "llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
        (8, "qwen3", {"tie_word_embeddings": True, "head_dim": 16}),
        (4, "qwen2_moe", EXPERTS | {"shared_expert_intermediate_size": 72, "mlp_only_layers": [1]}),
    ],
)
def test_our_decoder(save_checkpoint, tmp_path, size, kind, settings):
    save_checkpoint(kind, **EIGHT_HEADS | {"num_key_value_heads": 2} | settings)
    assert_parts_match(size, tmp_path, model_impl="native")


def test_random_weights_do_not_depend_on_the_ranks(write_config):
    assert_parts_match(2, write_config(), load_format="dummy")


def test_a_rank_holds_only_its_share(write_config):
    sizes = {"vocab_size": 4096, "intermediate_size": 1024, "num_key_value_heads": 4}
    folder = write_config(**EIGHT_HEADS | sizes)
    whole, own = (part(folder, 0, size, load_format="dummy") for size in (1, 4))
    for name, weight in whole.weights.storage.parts.items():
        share = own.weights.storage.parts[name].numel() / weight.numel()
        assert share == (1 if "norm" in name else 1 / 4)


def test_heads_that_do_not_divide_are_refused_with_the_sizes_that_do(write_config):
    folder = write_config(num_attention_heads=9, num_key_value_heads=3, hidden_size=72)
    with pytest.raises(InvalidArgumentError, match=r"tensor_parallel_size is 2.* into 1, 3, 9$"):
        part(folder, 0, 2, load_format="dummy")


def test_a_weight_of_the_wrong_shape_is_not_padded(save_checkpoint, tmp_path):
    save_checkpoint()
    quantised.edit_weights(tmp_path, {"model.layers.0.mlp.up_proj.weight": torch.ones(79, 48)})
    with pytest.raises(CheckpointError, match=r"up_proj.weight has shape \[79, 48\]"):
        part(tmp_path, 1, 2)


def save_fp8(save_checkpoint, folder, strategy, head_dim=128):
    sizes = {"hidden_size": 160, "num_attention_heads": 2, "head_dim": head_dim}
    experts = EXPERTS | {"num_experts": 2, "moe_intermediate_size": 128, "mlp_only_layers": [0]}
    model = save_checkpoint("qwen3_moe", intermediate_size=300, **sizes, **experts)
    config = quantised.BLOCKS if strategy == "block" else quantised.compressed(strategy)
    quantised.quantise_folder(folder, model, config, lambda name: "_proj" in name and strategy)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("strategy", ["tensor", "channel", "block"])
def test_fp8_checkpoints(save_checkpoint, tmp_path, monkeypatch, strategy):
    save_fp8(save_checkpoint, tmp_path, strategy)
    assert_parts_match(2, tmp_path, tolerance=1e-3)

    # What a GPU would keep in fp8 has the values that were just run.
    def matrices(model):
        dense, mixture = (layer.mlp.own for layer in model.weights.layers)
        first = model.weights.layers[0]
        projections = first.qkv, first.output.own, dense.gate_up, dense.down
        plain = [getattr(each, "matrix", (each.weight, None, False)) for each in projections]
        return [*plain, mixture.experts.gate_up, mixture.experts.down]

    pytest.importorskip("triton")
    expected = matrices(part(tmp_path, 1, 2))
    quantised.keep_fp8(monkeypatch)
    for kept, (floats, *_) in zip(matrices(part(tmp_path, 1, 2)), expected, strict=True):
        assert kept.weight.dtype == torch.float8_e4m3fn
        assert torch.equal(values_of(kept, torch.float32), floats)


def test_heads_that_end_inside_a_block_of_scales(save_checkpoint, tmp_path):
    save_fp8(save_checkpoint, tmp_path, "block", head_dim=96)
    with pytest.warns(RuntimeWarning, match="some fp8 weights are dequantised"):
        assert_parts_match(2, tmp_path, tolerance=1e-3)


def test_quantising_while_loading_is_as_close_as_on_one_rank(write_config):
    folder, options = write_config(), {"load_format": "dummy", "device": "cpu"}
    exact = logits_of(load_model(folder, **options).model)
    options["quantization"] = "fp8"
    error = torch.dist(logits_of(load_model(folder, **options).model), exact)
    found, _ = on_each_rank(
        2, lambda ranks: logits_of(load_model(folder, shard=Part(ranks), **options).model)
    )
    assert error / 2 < torch.dist(found, exact) < error * 1.5


OTHERS = "deepseek_v2 mixtral gemma3_text gemma4_text qwen3_5_text qwen3_next olmo2 phi3 granite"


@pytest.mark.parametrize(
    "model_type",
    [
        "deepseek_v3",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ["gpt_oss", *OTHERS.split()]),
    ],
)
def test_transformers_models(model_type):
    assert_cut_models_match(tiny_model(model_type))


@pytest.mark.parametrize(
    ("model_type", "settings"), [("cohere", {"use_qk_norm": True}), ("beam", {})]
)
def test_weights_that_each_head_has_its_own_of(model_type, settings):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    assert_cut_models_match(tiny_model(model_type, **settings))


def assert_cut_models_match(whole):
    tokens = torch.tensor([TOKENS])
    copies = [copy.deepcopy(whole) for _ in range(4)]

    def run(ranks):
        Part(ranks).cut_modules(model := copies[ranks.rank])
        return model(input_ids=tokens, use_cache=False).logits

    expected = whole(input_ids=tokens, use_cache=False).logits
    for found in on_each_rank(4, run):
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert copies[0].num_parameters() < 0.75 * whole.num_parameters()


@pytest.mark.parametrize(
    "model_type", ["deepseek_v3", pytest.param("mixtral", marks=pytest.mark.slow)]
)
def test_transformers_stacks_only_a_ranks_share_of_the_experts(model_type, tmp_path):
    (whole := tiny_model(model_type)).save_pretrained(tmp_path)
    checkpoint, ranks = Checkpoint(str(tmp_path), None), types.SimpleNamespace(rank=1, size=2)
    shard = types.SimpleNamespace(reading=Part(ranks).reading, cut_modules=lambda model: None)
    pretrained = Pretrained(checkpoint, checkpoint.config(), False, shard=shard)
    found = pretrained.read(CPU, torch.float32).model.layers[-1].mlp.experts
    narrow(expected := whole.model.layers[-1].mlp.experts, ranks)
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), atol=0, rtol=0)


def test_what_transformers_code_cannot_do_is_refused(tmp_path):
    tiny_model("gpt2").save_pretrained(tmp_path)
    with pytest.raises(InvalidArgumentError, match="GPT2LMHeadModel, which has no plan"):
        part(tmp_path, 0, 2)
    with pytest.raises(InvalidArgumentError, match="fp8 weights in transformers' code"):
        part(tmp_path, 0, 2, quantization="fp8")


def test_a_model_that_fails_once_it_is_cut_says_that_it_was(tmp_path, monkeypatch):
    tiny_model("llama").save_pretrained(tmp_path)
    monkeypatch.setattr(modules, "_cut_heads", lambda *_: None)  # as if the plan missed something
    with pytest.raises(CheckpointError, match="cut for tensor_parallel_size, which may be"):
        part(tmp_path, 0, 2, model_impl="transformers")
