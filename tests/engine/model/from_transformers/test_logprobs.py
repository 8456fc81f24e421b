"""Models from transformers give their own logprobs: chunked, preempted and on cache hits."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from bench.architectures.compare import ENGINE, TOLERANCE, compare, compare_crowded
from bench.architectures.tiny import WINDOW, build, tiny_config, tiny_model
from pagedkv import LLM
from pagedkv.engine.attend import PagedAttend
from pagedkv.engine.model import KVSpec, StateSpec, load_model

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
QUICK = ["qwen3_5_text", "gpt_oss", "gemma4_text", "deepseek_v3"]
OTHERS = """granite qwen3_moe qwen3_next gemma3_text glm4_moe_lite phi3 olmo2 olmo3 smollm3 gpt2
    gemma2 llama4_text diffllama olmo_hybrid lfm2""".split()  # noqa: SIM905


def assert_matches(found):
    assert found.error < TOLERANCE
    assert found.num_preemptions > 0
    assert found.num_cached_tokens > 0


@pytest.mark.parametrize(
    "model_type", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)]
)
def test_on_the_cpu(model_type):
    assert_matches(compare_crowded(tiny_model(model_type), device="cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", QUICK + OTHERS)
def test_in_graphs(model_type, device):
    assert_matches(compare_crowded(tiny_model(model_type).to(device), device=device))


@pytest.mark.slow
@pytest.mark.hub
def test_the_real_gpt2(device):
    name = "openai-community/gpt2"
    reference = transformers.AutoModelForCausalLM.from_pretrained(name).to(device)
    llm = LLM(name, device=device, num_blocks=16, **ENGINE)
    assert_matches(compare(llm, reference))
    assert llm.get_tokenizer().encode("Hello world") == [15496, 995]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "option"),
    [("gpt_oss", "sinks"), ("gpt_oss", "window"), ("gemma2", "soft_cap"), ("lfm2", "state")],
)
def test_the_comparison_notices_what_an_engine_drops(model_type, option, monkeypatch):
    attend, state = PagedAttend.__call__, PagedAttend.state

    def drop(self, *tensors, **options):
        lesser = WINDOW - 1 if option == "window" and options["window"] else None
        return attend(self, *tensors, **options | {option: lesser})

    def forget(self, layer):
        states, *layout = state(self, layer)
        return [torch.zeros_like(each) for each in states], *layout

    monkeypatch.setattr(
        PagedAttend, *("state", forget) if option == "state" else ("__call__", drop)
    )
    model = tiny_model(model_type)
    assert compare(LLM(model, num_blocks=256, **ENGINE), model).error > 10 * TOLERANCE


def test_each_layer_keeps_only_what_it_needs():
    def specs(model_type):
        return load_model(tiny_model(model_type)).model.layer_specs

    assert set(specs("deepseek_v3")) == {KVSpec(4, 1, 24 + 8, 24, latent=True)}
    assert specs("gemma4_text") == (
        KVSpec(4, 2, 16, 16, window=WINDOW),
        KVSpec(4, 1, 32, 32),
        KVSpec(4, 2, 16, 16, window=WINDOW, shares=0),
        KVSpec(4, 1, 32, 32, shares=1),
    )
    assert specs("qwen3_next")[0] == StateSpec(((3, 80), (4, 8, 12)), (torch.float32,) * 2)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("model_type", [*QUICK, "qwen3_moe"])
@pytest.mark.filterwarnings("ignore:.*unstable")
def test_rounding_alone_gets_no_model_refused(model_type, dtype, tmp_path, device):
    model = tiny_model(model_type)
    model.save_pretrained(tmp_path)
    llm = LLM(
        tmp_path,
        device=device,
        num_blocks=256,
        **ENGINE | {"dtype": dtype, "model_impl": "transformers"},
    )
    assert compare(llm, model).error < torch.inf


@pytest.mark.parametrize(
    "model_type",
    [
        "gemma3",
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in ("qwen3_5", "gemma4", "mistral3", "llama4")
        ),
    ],
)
def test_the_text_part_of_a_multimodal_checkpoint(model_type, tmp_path):
    config = tiny_config(transformers.CONFIG_MAPPING[model_type], text_config={"eos_token_id": 9})
    model = build(transformers.AutoModelForImageTextToText, config)
    model.save_pretrained(tmp_path)
    assert compare(LLM(tmp_path, device="cpu", num_blocks=256, **ENGINE), model).error < TOLERANCE
    loaded = load_model(tmp_path, device="cpu")
    assert 9 in loaded.eos_token_ids
    assert loaded.model.module.num_parameters() < model.num_parameters()


@pytest.mark.parametrize(
    ("model_type", "rope", "limit"),
    [
        (
            "phi3",
            {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [9.0] * 8},
            48,
        ),
        ("olmo2", {"rope_type": "dynamic", "factor": 4.0}, 64),
    ],
)
def test_rope_that_follows_the_longest_position_is_held_to_where_it_is_fixed(
    model_type, rope, limit
):
    original = {"original_max_position_embeddings": 48} if model_type == "phi3" else {}
    rope = rope | {"rope_theta": 100.0}
    model = tiny_model(model_type, max_position_embeddings=64, rope_parameters=rope, **original)
    long_text = torch.ones(1, 100, dtype=torch.int64)
    model(long_text)  # which leaves its frequencies stretched, before the engine starts and after
    llm, adapted = LLM(model, num_blocks=256, **ENGINE), load_model(model).model
    model(long_text)
    assert compare(llm, model).error < TOLERANCE
    assert (adapted.max_model_len, adapted.find_sync()) == (limit, None)


@pytest.mark.slow
def test_the_sweep():
    command = [sys.executable, "-m", "bench.architectures", "opt", "mamba"]
    result = subprocess.run(command, cwd=Path(__file__).parents[4], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    assert "1 run, 1 refused, 0 not built, 0 wrong" in result.stdout
