"""fp8 checkpoints against transformers on their dequantised weights."""

import functools

import pytest
import torch

from bench.architectures.compare import ENGINE, TOLERANCE, compare
from pagedkv import LLM, SamplingParams
from pagedkv.engine import assembly
from pagedkv.engine.layers import Linear
from pagedkv.engine.model import load_model
from pagedkv.errors import CheckpointError, InvalidArgumentError
from tests.engine.layers.fp8 import error
from tests.engine.model.dense import TOKENS, dense_logits
from tests.engine.model.quantised import (
    BLOCKS,
    compressed,
    edit_weights,
    keep_fp8,
    quantise_folder,
)

# q has 144 rows and k 48, so the fused product's blocks do not line up.
RAGGED = {"hidden_size": 144, "intermediate_size": 136, "num_hidden_layers": 1}
UP = "model.layers.0.mlp.up_proj"
FORMS = {
    "blocks": (BLOCKS, lambda name: "lm_head" not in name and "block", "weight_scale_inv"),
    "tensor": (compressed("tensor"), lambda name: "tensor"),
    "channel": (
        compressed(ignore=["re:.*o_proj"]),
        lambda name: "o_proj" not in name and "channel",
    ),
    "mixed": (
        compressed("block"),
        lambda name: "up_proj" not in name and ("channel" if "k_proj" in name else "block"),
    ),
}


@pytest.fixture
def save_fp8(save_checkpoint, tmp_path):
    def save(form, **settings):
        model = save_checkpoint("qwen2", **RAGGED | settings)
        quantise_folder(tmp_path, model, *FORMS[form])
        return model

    return save


@torch.no_grad()
@pytest.mark.parametrize("form", FORMS)
def test_a_checkpoint_matches_its_dequantised_weights(
    save_fp8, tmp_path, device, monkeypatch, form
):
    expected = save_fp8(form)(TOKENS[None]).logits[0]
    logits = dense_logits(load_model(tmp_path, device="cpu"))
    torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)

    pytest.importorskip("triton")
    keep_fp8(monkeypatch)
    loaded = load_model(tmp_path, device=device, dtype="float16")
    assert loaded.model.weights.layers[0].qkv.matrix.weight.dtype == torch.float8_e4m3fn
    assert error(dense_logits(loaded, TOKENS[:5]), expected[:5]) < 0.01


def test_the_engine_runs_an_fp8_checkpoint(save_fp8, tmp_path):
    model = save_fp8("blocks", use_sliding_window=True, sliding_window=6, max_window_layers=0)
    found = compare(LLM(tmp_path, device="cpu", num_blocks=8, **ENGINE), model)
    assert found.error < TOLERANCE
    assert found.num_preemptions


def test_static_input_scales_are_passed_over(save_fp8, tmp_path):
    save_fp8("tensor")
    expected = dense_logits(load_model(tmp_path, device="cpu"))
    edit_weights(tmp_path, {f"{UP}.input_scale": torch.ones(())})
    assert torch.equal(
        dense_logits(load_model(tmp_path, device="cpu", quantization="fp8")), expected
    )


def test_an_fp8_head_beside_tied_embeddings(save_fp8, write_config, tmp_path):
    save_fp8("tensor")
    expected = dense_logits(load_model(tmp_path, device="cpu"))
    write_config("qwen2", **RAGGED, tie_word_embeddings=True, quantization_config=compressed())
    with pytest.warns(RuntimeWarning, match="tie_word_embeddings"):
        assert torch.equal(dense_logits(load_model(tmp_path, device="cpu")), expected)


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_quantising_while_loading(save_checkpoint, tmp_path, monkeypatch, load_format):
    save_checkpoint()
    load = functools.partial(load_model, tmp_path, device="cpu", load_format=load_format)
    exact, rounded = load().model.weights, load(quantization="fp8").model.weights
    assert torch.equal(rounded.head.weight, exact.head.weight)
    assert torch.equal(rounded.embedding, exact.embedding)
    assert 0.01 < error(rounded.layers[1].qkv.weight, exact.layers[1].qkv.weight) < 2**-4

    pytest.importorskip("triton")
    keep_fp8(monkeypatch)
    kept = load(quantization="fp8").model.weights.layers[1].mlp.gate_up.matrix
    assert torch.equal(kept.weight.float() * kept.scales, rounded.layers[1].mlp.gate_up.weight)


def test_the_engine_quantises_the_toy(monkeypatch):
    def logprobs():
        llm = LLM("toy", device="cpu", num_blocks=8)
        [output] = llm.generate("Hi", SamplingParams(temperature=0, logprobs=0))
        return output.outputs[0].cumulative_logprob

    exact = logprobs()
    fp8 = lambda *model, **options: load_model(*model, **options | {"quantization": "fp8"})  # noqa: E731
    monkeypatch.setattr(assembly, "load_model", fp8)
    assert exact != logprobs() == pytest.approx(exact, rel=0.2)


@pytest.mark.parametrize(
    ("config", "scales", "rounds_inputs"),
    [
        (BLOCKS | {"modules_to_not_convert": ["layers.1.self_attn"]}, (2, 2), True),
        (compressed(ignore=["model.layers.1.self_attn.o_proj"], inputs=False), (256, 1), False),
        (compressed("block", ignore=[r"re:.*\.1\..*o_proj"]), (2, 2), True),
    ],
)
def test_random_weights_follow_the_config(write_config, monkeypatch, config, scales, rounds_inputs):
    pytest.importorskip("triton")
    keep_fp8(monkeypatch)
    folder = write_config(hidden_size=256, quantization_config=config)
    first, second = load_model(folder, device="cpu", load_format="dummy").model.weights.layers
    assert first.output.matrix.scales.shape == scales
    assert first.output.matrix.rounds_inputs == rounds_inputs
    assert isinstance(second.output, Linear)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "gptq"}, "quant_method must be fp8 or compressed-tensors.*gptq"),
        ({"bits": 4}, "quant_method.*missing"),
        ("fp8", "quantization_config"),
        (BLOCKS | {"fmt": "e5m2"}, "fmt.*e5m2"),
        (BLOCKS | {"weight_block_size": [1, 32]}, r"weight_block_size.*\[1, 32\]"),
        (BLOCKS | {"modules_to_not_convert": "lm_head"}, "modules_to_not_convert"),
        (compressed(weights={"type": "int"}), "group_0.*type.*int"),
        (compressed(weights={"num_bits": 4}), "num_bits.*4"),
        (compressed(weights={"symmetric": False}), "symmetric"),
        (compressed("group"), "strategy.*group"),
        (compressed("block", weights={"block_structure": [64, 64]}), "block_structure"),
        (compressed(transform_config={"config_groups": {"u": {}}}), "transform_config"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed(kv_cache_scheme={"type": "int"}), "kv_cache_scheme"),
        (compressed(ignore=["re:("]), "is no pattern"),
    ],
)
def test_another_scheme_is_refused_by_name(write_config, config, named):
    with pytest.raises(CheckpointError, match=named):
        load_model(write_config(quantization_config=config), quantization="fp8")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({f"{UP}.weight_scale": None}, f"{UP}.weight_scale is missing"),
        ({f"{UP}.weight_scale": torch.ones(136, 2)}, r"weight_scale has shape \[136, 2\]"),
        ({f"{UP}.weight_scale": torch.ones(1, dtype=torch.uint8)}, "weight_scale is U8"),
        ({f"{UP}.weight": torch.ones(136, 144).to(torch.float8_e5m2)}, "weight is F8_E5M2"),
        ({f"{UP}.weight": torch.ones(1, 144).to(torch.float8_e4m3fn)}, r"has shape \[1, 144\]"),
        ({f"{UP}.weight": torch.ones(136, 144)}, "weight_scale, which config.json does not use"),
        ({f"{UP}.weight_zero_point": torch.ones(1)}, "weight_zero_point"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(save_fp8, tmp_path, changes, named):
    save_fp8("tensor")
    edit_weights(tmp_path, changes)
    with pytest.raises(CheckpointError, match=named):
        load_model(tmp_path)


def test_the_option_takes_fp8_and_a_checkpoint():
    for model, name in ("toy", "awq"), (load_model("toy").model, "fp8"):
        with pytest.raises(InvalidArgumentError, match="quantization"):
            load_model(model, quantization=name)
