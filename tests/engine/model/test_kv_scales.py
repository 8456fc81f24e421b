"""The scales of an fp8 cache: from a checkpoint, from calibration, or from a model's specs."""

import dataclasses
import functools

import pytest
import torch

from bench.architectures.compare import ENGINE, TOLERANCE, compare
from bench.architectures.tiny import tiny_model
from pagedkv import LLM, SamplingParams
from pagedkv.attention.sampled import SampledAttention
from pagedkv.engine import assembly
from pagedkv.engine.model import KVSpec, load_model
from pagedkv.errors import CheckpointError, InvalidArgumentError
from tests.engine.layered import STATE, Layered, text
from tests.engine.model.quantised import compressed, edit_config, edit_weights

ATTENTION = "model.layers.0.self_attn"
ROUNDING = 0.3  # what an fp8 cache that does not saturate does to these tiny models' logprobs


@pytest.fixture
def loud(save_checkpoint, tmp_path):
    """A checkpoint whose K is far past 448, and whose V is far below fp8's smallest number."""
    model = save_checkpoint(num_hidden_layers=1)
    attention = model.model.layers[0].self_attn
    for name, factor in {"q": 2e-4, "k": 1e3, "v": 1e-4, "o": 1e4}.items():
        getattr(attention, f"{name}_proj").weight.data *= factor
    model.save_pretrained(tmp_path)
    return model


def engine_error(source, model, **options):
    return compare(LLM(source, device="cpu", num_blocks=64, **ENGINE, **options), model).error


def calibrating(monkeypatch):
    load = lambda *model, **options: load_model(*model, **options | {"calculate_kv_scales": True})  # noqa: E731
    monkeypatch.setattr(assembly, "load_model", load)


def test_stored_and_calibrated_scales_keep_the_range(loud, tmp_path, monkeypatch):
    error = functools.partial(engine_error, tmp_path, loud)
    assert error(kv_cache_dtype="fp8") > 5 * ROUNDING
    with monkeypatch.context() as patch:
        calibrating(patch)
        assert error(kv_cache_dtype="fp8") < ROUNDING

    scales = {"k_scale": torch.tensor([23.0]), "v_scale": torch.tensor(3e-6)}
    edit_weights(tmp_path, {f"{ATTENTION}.{name}": scale for name, scale in scales.items()})
    fp8 = {"type": "float", "num_bits": 8}
    edit_config(tmp_path, quantization_config=compressed(config_groups={}, kv_cache_scheme=fp8))
    assert error(kv_cache_dtype="fp8") < ROUNDING
    assert error() < TOLERANCE


@pytest.mark.parametrize(
    ("tensors", "expected"),
    [
        ({"k_proj.k_scale": 2.0, "v_proj.v_scale": 3.0, "q_scale": 0.0}, (2, 3)),
        ({"k_proj.output_scale": 2.0, "v_proj.output_scale": 3.0}, (2, 3)),
        ({"k_scale": [[[1.0]], [[2.0]]], "v_scale": [[[3.0]], [[1.0]]]}, (2, 3)),
        ({"kv_scale": 2.0}, (2, 2)),
        ({"k_scale": 2.0}, "v_scale is missing"),
        ({"k_scale": 2.0, "v_scale": 0.0}, "v_scale must be positive"),
        ({"k_scale": torch.nan, "v_scale": 1.0}, "k_scale must be positive"),
        ({"k_scale": 2, "v_scale": 1.0}, "k_scale is I64"),
    ],
)
def test_the_forms_of_stored_scales(save_checkpoint, tmp_path, tensors, expected):
    save_checkpoint()
    edit_weights(tmp_path, {f"{ATTENTION}.{name}": torch.tensor(x) for name, x in tensors.items()})
    if isinstance(expected, str):
        with pytest.raises(CheckpointError, match=expected):
            load_model(tmp_path)
        return
    specs = load_model(tmp_path).model.layer_specs
    assert [(spec.k_scale, spec.v_scale) for spec in specs] == [expected, (None, None)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sampled_attention": SampledAttention(num_samples=4096, min_length=8)},
        pytest.param({"attention_backend": "triton"}, marks=pytest.mark.slow),
    ],
)
def test_every_kind_of_layer_rounds_by_its_own_scales(device, monkeypatch, options):
    specs = [
        KVSpec(2, 1, 16, window=6, k_scale=0.002, v_scale=30),
        STATE,
        KVSpec(2, 1, 32, 16, latent=True, k_scale=50),
        KVSpec(2, 1, 16, window=6, shares=0),
    ]

    class Rounding(Layered):
        def forward(self, token_ids, positions, attend):
            def rounded(layer, q, k, v, **others):
                pairs = (k, specs[layer].k_scale), (v, specs[layer].v_scale)
                kv = (x if x is None else through_fp8(x / scale) * scale for x, scale in pairs)
                return attend(layer, q, *kv, **others)

            rounded.state = attend.state
            return super().forward(token_ids, positions, rounded)

    def through_fp8(x):
        return x.clamp(-448, 448).to(torch.float8_e4m3fn).float()

    def logprobs(kind, **more):
        llm = LLM(
            kind(*specs, device=device),
            num_blocks=16,
            block_size=16,
            max_num_seqs=2,
            **options,
            **more,
        )
        params = SamplingParams(max_tokens=3, logprobs=0, seed=0, n=2)
        [output] = llm.generate([text(18)], params, use_tqdm=False)
        return [each.cumulative_logprob for each in output.outputs]

    if "attention_backend" in options:
        from tests.engine.layers.fp8 import mend_interpreter

        mend_interpreter(monkeypatch)
    assert logprobs(Layered, kv_cache_dtype="fp8") == pytest.approx(logprobs(Rounding), abs=5e-3)


@pytest.mark.parametrize(
    "model_type",
    [
        "deepseek_v3",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("gemma4_text", "qwen3_next")),
    ],
)
def test_transformers_code_is_calibrated_too(monkeypatch, model_type):
    model = tiny_model(model_type)
    specs = load_model(model, calculate_kv_scales=True).model.layer_specs
    writers = [spec for spec in specs if isinstance(spec, KVSpec) and spec.shares is None]
    assert all(2**-12 < spec.k_scale < 1 for spec in writers)
    unscaled = engine_error(model, model, kv_cache_dtype="fp8")
    calibrating(monkeypatch)
    assert TOLERANCE < engine_error(model, model, kv_cache_dtype="fp8") < 2 * unscaled


def test_what_cannot_be_calibrated(save_checkpoint, tmp_path):
    with pytest.raises(InvalidArgumentError, match=r"calculate_kv_scales.*k_scale"):
        load_model(Layered(KVSpec(2, 1, 16)), calculate_kv_scales=True)
    save_checkpoint()
    edit_weights(tmp_path, {f"{ATTENTION}.v_proj.weight": torch.full((16, 48), torch.nan)})
    with pytest.raises(CheckpointError, match="layer 0 is not finite"):
        load_model(tmp_path, calculate_kv_scales=True)


@pytest.mark.parametrize("scale", [0, -1.0, torch.nan, True, "1", torch.ones(())])
def test_a_specs_scale_is_a_positive_number(scale):
    with pytest.raises(InvalidArgumentError, match="v_scale"):
        dataclasses.replace(KVSpec(2, 1, 16), v_scale=scale)
