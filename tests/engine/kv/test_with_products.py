"""New weights, sleep, tiers and files, with experts, fp8, a scaled cache and swapped layers."""

from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file

from bench.architectures.tiny import tiny_model
from pagedkv import SamplingParams
from pagedkv.engine.kv import identity
from pagedkv.engine.model import load_model
from pagedkv.engine.model.from_transformers import pretrained
from pagedkv.engine.model_tensors import named_weights
from pagedkv.engine.training.stowing import Stowed
from pagedkv.engine.training.updates import check_update
from pagedkv.errors import InvalidArgumentError, KVFileError
from tests.engine.kv.helpers import HOST, churn, sources
from tests.engine.layered import text
from tests.engine.model.quantised import BLOCKS, edit_config, keep_fp8, quantise_folder
from tests.engine.test_llm import generate, make

SCALED = {"kv_cache_dtype": "fp8", "calculate_kv_scales": True}
FP8, ROUTE = {"quantization": "fp8"}, {"model_impl": "transformers"}
OTHER_LAYERS = {"qwen3_5_text": "linear", "gemma3_text": "sliding", "gpt_oss": "sliding"}
UP = "model.layers.0.mlp.experts.1.up_proj"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def save(folder, kind, seed, *, in_fp8=False):
    settings = {"num_hidden_layers": 2}
    if other := OTHER_LAYERS.get(kind):
        settings["layer_types"] = [f"{other}_attention", "full_attention"]
    model, generator = tiny_model(kind, **settings), torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        weight.data.mul_(1 + torch.randn(weight.shape, generator=generator) / 8)
    model.save_pretrained(folder)
    if in_fp8:
        quantise_folder(
            folder, model, BLOCKS, lambda n: "_proj" in n and "block", "weight_scale_inv"
        )
    return model


def logprobs(llm):
    [output] = generate(llm, text(21), SamplingParams(temperature=0, max_tokens=3, logprobs=0))
    return pytest.approx(output.outputs[0].cumulative_logprob, abs=1e-4), sources(output)


def fingerprint(model):
    tensors, settings = identity._of_model(model)
    return identity.digest_tensors(tensors), settings


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("kind", "in_fp8", "options"),
    [
        ("qwen2_moe", False, FP8),
        ("qwen3_moe", True, {}),
        slow("qwen3_moe", False, ROUTE),
        slow("deepseek_v3", True, {}),
        slow("gpt_oss", False, FP8),
        slow("mixtral", False, FP8),
        slow("gemma3_text", False, {}),
        slow("gpt_oss", False, {}),
        slow("deepseek_v3", False, {}),
        slow("qwen3_5_text", False, {}),
    ],
)
def test_an_updated_engine_is_one_that_started_so(kind, in_fp8, options, tmp_path):
    old = save(tmp_path / "old", kind, 0, in_fp8=in_fp8)
    save(tmp_path / "new", kind, 1, in_fp8=in_fp8)
    options = options | HOST | {"num_blocks": 40}
    llm, fresh = (make(tmp_path / name, **options) for name in ("old", "new"))
    (before, _), (after, _) = logprobs(llm), logprobs(fresh)
    assert before.expected != after
    fresh.export_kv(text(21), tmp_path / "kv")
    with pytest.raises(KVFileError, match="other weights"):
        llm.import_kv(tmp_path / "kv")

    llm.load_weights(load_file(tmp_path / "new" / "model.safetensors"))
    assert llm.import_kv(tmp_path / "kv") == 20
    assert logprobs(llm) == (after.expected, (20, 0, 0))
    llm.sleep(level=2)
    stowed = Stowed(llm.llm_engine._trainee._loaded.model, torch.device("cpu"))
    weights = named_weights(llm.llm_engine._trainee._loaded.model).values()
    stowed.stow()
    assert not any(each.untyped_storage().nbytes() for each in weights)
    stowed.fetch()
    llm.wake_up()
    assert logprobs(llm) == (after.expected, (0, 20, 0))

    if not in_fp8:
        llm.load_weights(old.named_parameters())  # with all experts in one tensor
        assert logprobs(llm) == (before.expected, (0, 0, 0))


@pytest.mark.parametrize("in_fp8", [False, True])
@pytest.mark.parametrize("route", [{}, slow(ROUTE)])
def test_weights_that_stay_in_fp8(in_fp8, route, tmp_path, monkeypatch):
    pytest.importorskip("triton")
    keep_fp8(monkeypatch)
    monkeypatch.setattr("pagedkv.engine.model.from_transformers.model.check_model", Mock())
    models = []
    for seed in 0, 1:
        original = save(folder := tmp_path / str(seed), "qwen3_moe", seed, in_fp8=in_fp8)
        models.append(load_model(folder, device="cpu", **FP8 | route).model)
    (model, fresh), new = models, load_file(tmp_path / "1" / "model.safetensors")
    assert named_weights(model)[f"{UP}.weight"].dtype == torch.float8_e4m3fn

    def update(tensors):
        for write in check_update(model, tensors):
            write()
        return fingerprint(model)

    assert fingerprint(model) != fingerprint(fresh) == update(new)
    doubled = f"{UP}.weight_scale_inv" if in_fp8 else f"{UP}.weight"  # only a scale changes
    assert update(new | {doubled: 2 * new[doubled]}) != fingerprint(fresh)
    if not in_fp8:
        assert update(original.named_parameters()) == fingerprint(fresh)


def test_fp8_values_come_with_their_scales(tmp_path):
    save(tmp_path, "qwen3_moe", 0, in_fp8=True)
    llm, stored = make(tmp_path), load_file(tmp_path / "model.safetensors")
    weight, scales = f"{UP}.weight", f"{UP}.weight_scale_inv"
    for bad, cause in [
        ({weight: stored[weight]}, "in the same call"),
        ({scales: stored[scales]}, "in the same call"),
        (stored | {weight: stored[weight].float()}, "floats alone"),
        (stored | {weight: stored[weight][1:]}, "has shape"),
        (stored | {scales: torch.ones(3)}, r"of shape \[1, 1\] as before"),
        (stored | {"model.layers.0.self_attn.k_scale": torch.ones(())}, "scale of an fp8 cache"),
    ]:
        with pytest.raises(InvalidArgumentError, match=cause):
            llm.load_weights(bad)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_calibrated_cache(tmp_path):
    llm, name = make(**SCALED | HOST), "model.layers.1.self_attn.v_proj.weight"
    expected, _ = logprobs(llm)
    llm.export_kv(text(21), tmp_path / "kv")
    assert make(**SCALED).import_kv(tmp_path / "kv") == 20
    with pytest.raises(KVFileError, match="other layers"):
        make(kv_cache_dtype="fp8").import_kv(tmp_path / "kv")
    churn(llm)
    llm.sleep()
    llm.wake_up()
    assert logprobs(llm) == (expected.expected, (0, 20, 0))

    weight = named_weights(llm.llm_engine._runner._model)[name].clone()
    llm.load_weights({name: 2 * weight})
    for factor in 16, 0.001:
        with pytest.warns(RuntimeWarning, match="calculate_kv_scales.*layer 1"):
            llm.load_weights({name: factor * weight})


def test_the_routing_is_part_of_a_files_origin(tmp_path):
    save(tmp_path, "qwen3_moe", 0)
    found = []
    for change in {}, {"num_experts_per_tok": 1}, {"norm_topk_prob": True}:
        edit_config(tmp_path, **{"norm_topk_prob": False, "num_experts_per_tok": 2} | change)
        found.append(str(fingerprint(load_model(tmp_path, device="cpu").model)))
    assert len(set(found)) == 3


@pytest.mark.slow
def test_how_the_route_holds_a_model_is_no_part_of_it(tmp_path, monkeypatch):
    original = save(tmp_path, "qwen3_moe", 0)
    swapped, adopted = load_model(tmp_path, device="cpu", **ROUTE), load_model(original)
    assert fingerprint(swapped.model)[0] == identity.digest_tensors(
        load_file(tmp_path / "model.safetensors")
    )
    edit_config(tmp_path, transformers_version="9.0")
    monkeypatch.setattr(pretrained, "lay_out", lambda model: None)
    monkeypatch.setattr("pagedkv.engine.model.from_transformers.fused.swap_layers", lambda *_: dict)
    assert fingerprint(load_model(tmp_path, device="cpu", **ROUTE).model) == fingerprint(
        swapped.model
    )
    assert fingerprint(load_model(original).model) == fingerprint(adopted.model)
    original.model.layers[0].self_attn.scaling /= 2
    assert fingerprint(load_model(original).model) != fingerprint(adopted.model)
