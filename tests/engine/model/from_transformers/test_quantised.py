"""fp8 and MXFP4 checkpoints in transformers' code, against that code on dequantised weights."""

import pytest
import torch
from safetensors.torch import load_file

from bench.architectures.compare import ENGINE, TOLERANCE, compare
from bench.architectures.tiny import tiny_model
from pagedkv import LLM
from pagedkv.engine.model import load_model
from pagedkv.engine.model.check.dense import DenseRunner, Piece
from pagedkv.engine.model.from_transformers.fp8_modules import Fp8Experts, Fp8Module
from pagedkv.engine.model_tensors import leaves, named_weights
from pagedkv.errors import CheckpointError, InvalidArgumentError
from tests.engine.layers.fp8 import error
from tests.engine.model.from_transformers.test_fused import Launches
from tests.engine.model.quantised import (
    BLOCKS,
    compressed,
    edit_config,
    edit_weights,
    keep_fp8,
    quantise_folder,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

FP8 = torch.float8_e4m3fn
LAYER = "model.layers.0"
OTHER_LAYERS = {"qwen3_5_text": "linear", "gpt_oss": "sliding"}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def save(folder, kind, form=None, **settings):
    if other := OTHER_LAYERS.get(kind):
        settings["layer_types"] = [f"{other}_attention", "full_attention"]
    model = tiny_model(kind, **{"num_hidden_layers": 2} | settings)
    model.save_pretrained(folder)
    kept = ("gate.weight", "in_proj_a.weight", "in_proj_b.weight")
    if form == "block":
        scheme = BLOCKS, lambda name: not name.endswith(kept) and form, "weight_scale_inv"
        quantise_folder(folder, model, *scheme)
    elif form:
        quantise_folder(folder, model, compressed(form), lambda n: not n.endswith(kept) and form)
    return model


def load(folder, **options):
    return load_model(folder, **{"device": "cpu", "model_impl": "transformers"} | options)


def logits(loaded, length):
    return DenseRunner(loaded.model, loaded.device).step([Piece(0, 0, [*range(3, 3 + length)])])[0]


def kinds(loaded, kind):
    modules = loaded.model.module.named_modules()
    return {path.rpartition(".")[2] for path, module in modules if isinstance(module, kind)}


@pytest.mark.parametrize(
    ("kind", "form", "settings"),
    [
        ("qwen2", "block", {"hidden_size": 144, "intermediate_size": 136}),
        ("deepseek_v3", "block", {}),
        slow("mixtral", "channel", {}),  # whose experts have other names in a checkpoint
        slow("qwen3_5_text", "block", {}),
        slow("phi3", "tensor", {}),
    ],
)
def test_the_engine_matches_the_dequantised_weights(tmp_path, kind, form, settings):
    model = save(tmp_path, kind, form, **settings)
    llm = LLM(tmp_path, device="cpu", model_impl="transformers", num_blocks=256, **ENGINE)
    assert compare(llm, model).error < TOLERANCE


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize(
    ("kind", "form", "settings", "in_fp8"),
    [
        ("qwen2", "block", {"intermediate_size": 136, "num_hidden_layers": 1}, "q_proj up_proj"),
        ("deepseek_v3", "channel", {"num_experts_per_tok": 4}, "q_b_proj experts"),
        ("qwen3_5_text", "block", {}, "in_proj_z out_proj"),
        ("gpt_oss", None, {"num_experts_per_tok": 4}, "k_proj experts"),
    ],
)
def test_weights_stay_in_fp8(tmp_path, device, monkeypatch, kind, form, settings, in_fp8):
    """With all experts chosen, rounding cannot change the choice."""
    kernels = pytest.importorskip("pagedkv.engine.experts.fused")
    save(tmp_path, kind, form, **settings)
    expected = logits(load(tmp_path, quantization="fp8"), 5)
    keep_fp8(monkeypatch)
    if device == "cpu":  # the interpreter would take minutes over the start-up check
        monkeypatch.setattr(
            "pagedkv.engine.model.from_transformers.model.check_model", lambda *_, **__: None
        )
    loaded = load(tmp_path, device=device, dtype="float16", quantization="fp8")
    found = kinds(loaded, Fp8Module | Fp8Experts)
    assert found >= set(in_fp8.split())
    assert not found & {"kv_b_proj", "in_proj_a", "gate", "lm_head"}
    monkeypatch.setattr("pagedkv.engine.experts.ops.implementation", lambda device: kernels)
    for length in 1, 5:
        assert error(logits(loaded, length), expected[:length]) < 0.03


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["qwen2", "deepseek_v3"])
def test_fp8_in_graphs(tmp_path, device, kind):
    settings = {"num_experts_per_tok": 4} if kind == "deepseek_v3" else {}
    model = save(tmp_path, kind, "block", intermediate_size=256, **settings).to(device)
    edit_config(tmp_path, quantization_config=compressed("block", inputs=False))
    options = ENGINE | {"dtype": "float16", "model_impl": "transformers"}
    assert compare(LLM(tmp_path, device=device, num_blocks=256, **options), model).error < 0.2


@pytest.mark.parametrize("form", [None, "block"])
def test_a_layer_launches_what_our_decoder_does_and_keeps_no_floats(tmp_path, monkeypatch, form):
    pytest.importorskip("triton")
    save(tmp_path, "qwen3", form, attention_bias=True)
    keep_fp8(monkeypatch)
    monkeypatch.setattr("pagedkv.gpu.runtime.launch", lambda *_, **__: None)
    monkeypatch.setattr(
        "pagedkv.engine.model.from_transformers.model.check_model", lambda *_, **__: None
    )
    ours, theirs = (
        load(tmp_path, dtype="float16", quantization="fp8", model_impl=name).model
        for name in ("native", "transformers")
    )
    for num_tokens, kernel in (1, "fp8_matvec_kernel"), (40, "fp8_matmul_kernel"):
        # Our decoder keeps the head in fp8 too, if it is stored so.
        counts = [Launches(each, num_tokens).counts[kernel] for each in (ours, theirs)]
        assert counts == [8 + bool(form), 8]
    tensors = (each for _, each in leaves(theirs) if isinstance(each, torch.Tensor))
    assert {each.shape for each in tensors if each.ndim > 1 and each.itemsize == 2} == {(128, 64)}
    for name, weight in named_weights(ours).items():
        if weight.dtype == FP8 and form and "head" not in name:
            assert torch.equal(weight.float(), named_weights(theirs)[name].float())


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_quantising_while_loading(tmp_path, load_format):
    save(tmp_path, "qwen2_moe")
    exact, rounded = (
        named_weights(load(tmp_path, load_format=load_format, quantization=name).model)
        for name in (None, "fp8")
    )
    for name, weight in exact.items():
        if name.endswith(("_proj", "_proj.weight")):
            assert 0.01 < error(rounded[name], weight) < 2**-4
        else:
            assert torch.equal(rounded[name], weight)


def test_what_cannot_be_quantised_says_so(tmp_path, monkeypatch):
    tiny_model("gpt2").save_pretrained(tmp_path / "a")
    with pytest.raises(InvalidArgumentError, match=r"GPT2LMHeadModel have no nn\.Linear"):
        load(tmp_path / "a", quantization="fp8")
    pytest.importorskip("triton")
    tiny_model("llama4_text").save_pretrained(tmp_path / "b")
    keep_fp8(monkeypatch)
    with pytest.raises(RuntimeWarning, match="Llama4TextExperts keeps 16-bit weights"):
        load(tmp_path / "b", quantization="fp8")


@pytest.mark.parametrize("kind", ["qwen2", slow("mixtral")])
def test_names_without_the_base_models_prefix(tmp_path, kind):
    save(tmp_path, kind, "channel")
    names = (f"{LAYER}.self_attn.{each}_scale" for each in "kv")
    edit_weights(tmp_path, dict(zip(names, torch.tensor([0.5, 4.0]), strict=True)))
    expected, tensors = logits(load(tmp_path), 5), load_file(tmp_path / "model.safetensors")
    renamed = {name.removeprefix("model."): each for name, each in tensors.items()}
    edit_weights(tmp_path, dict.fromkeys(tensors) | renamed)
    loaded = load(tmp_path)
    assert torch.equal(logits(loaded, 5), expected)
    assert loaded.model.layer_specs[0].v_scale == 4


def test_llama_4s_fp8_experts_are_refused_for_how_they_are_stored(tmp_path):
    save(tmp_path, "llama4_text", num_hidden_layers=4)
    experts = f"{LAYER}.feed_forward.experts"
    changes = {f"{experts}.down_proj": None}
    for index, weight in enumerate(load_file(tmp_path / "model.safetensors")[min(changes)]):
        changes[f"{experts}.{index}.down_proj.weight"] = weight.T.contiguous().to(FP8)
        changes[f"{experts}.{index}.down_proj.weight_scale"] = torch.ones(1)
    edit_weights(tmp_path, changes)
    edit_config(tmp_path, quantization_config=compressed("tensor"))
    with pytest.raises(CheckpointError, match=f"stores {experts} one by one"):
        load(tmp_path)


def test_a_checkpoints_cache_scales(tmp_path):
    save(tmp_path, "qwen3_5_text", "tensor")
    names = (f"model.layers.1.self_attn.{kind}_scale" for kind in "kv")
    edit_weights(tmp_path, dict(zip(names, torch.tensor([0.5, 4.0]), strict=True)))
    _, spec = load(tmp_path).model.layer_specs
    assert (spec.k_scale, spec.v_scale) == (0.5, 4)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"mlp.experts.1.up_proj.weight_scale": None}, r"1\.up_proj\.weight_scale is missing"),
        ({"mlp.experts.1.up_proj.weight": None}, r"1\.up_proj\.weight is missing"),
        ({"self_attn.q_proj.weight_scale": torch.ones(3)}, r"weight_scale has shape \[3\]"),
        ({"self_attn.q_proj.weight": torch.ones(64, 64)}, "weight_scale, which config.json does"),
        ({"self_attn.q_proj.weight": torch.ones(1, 64).to(FP8)}, r"has shape \[1, 64\]"),
        ({"self_attn.q_proj.weight": torch.ones(64, 64).to(torch.int8)}, "weight is I8"),
        ({"mlp.experts.down_proj": torch.ones(4, 64, 32).to(FP8)}, "one expert's"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(tmp_path, changes, named):
    save(tmp_path, "qwen3_moe", "tensor", num_hidden_layers=1)
    edit_weights(tmp_path, {f"{LAYER}.{name}": each for name, each in changes.items()})
    with pytest.raises(CheckpointError, match=named):
        load(tmp_path)


def test_a_weight_that_transformers_rearranges_is_refused(tmp_path, monkeypatch):
    save(tmp_path, "qwen3_moe", "tensor", num_hidden_layers=1)
    monkeypatch.setattr(  # as when it permutes: what it saves is no view of the weight
        "pagedkv.engine.model.from_transformers.checkpoint_names.revert_weight_conversion",
        lambda module, weights: {name: each.clone() for name, each in weights.items()},
    )
    with pytest.raises(CheckpointError, match=r"rearranges the weight .*q_proj"):
        load(tmp_path)


@torch.no_grad()
def test_mxfp4(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model, changes = save(tmp_path, "gpt_oss", intermediate_size=32), {}
    for name, weight in model.named_parameters():
        if weight.ndim == 3:
            shape = len(weight), weight.shape[2], weight.shape[1] // 32
            blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            scales = torch.randint(120, 124, shape, dtype=torch.uint8)
            weight.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
            changes |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
    edit_weights(tmp_path, changes)
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    assert compare(LLM(tmp_path, device="cpu", num_blocks=256, **ENGINE), model).error < TOLERANCE
    rounded = named_weights(load(tmp_path, quantization="fp8").model)
    for name, weight in model.named_parameters():
        assert weight.ndim < 3 or 0 < error(rounded[name], weight) < 2**-4

    name, good = f"{LAYER}.mlp.experts.down_proj", load_file(tmp_path / "model.safetensors")
    good = {key: each.clone() for key, each in good.items()}
    blocks, scales = f"{name}_blocks", f"{name}_scales"
    for bad, named in [
        ({scales: None}, "down_proj_scales is missing"),
        ({scales: good[scales][1:]}, "down_proj_scales has shape"),
        ({blocks: good[blocks].float()}, "must be U8"),
        ({blocks: good[blocks][1:], scales: good[scales][1:]}, "down_proj has shape"),
    ]:
        edit_weights(tmp_path, good | bad)
        with pytest.raises(CheckpointError, match=named):
            load(tmp_path)
