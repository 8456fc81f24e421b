"""Checkpoints as people save, copy and edit them, in transformers' code."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from bench.architectures.tiny import build, tiny_config, tiny_model
from pagedkv.engine.model import load_model
from pagedkv.errors import CheckpointError

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
SCALING = {"factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", **SCALING}
EMBEDDING = "model.embed_tokens.weight"


@pytest.fixture
def save(tmp_path):
    """Save a tiny model, and then make `edits` to its config.json."""

    def write(model_type="olmo2", edits=(), **settings):
        tiny_model(model_type, **settings).save_pretrained(tmp_path)
        edit_config(tmp_path, lambda values: values.update(edits))
        return tmp_path

    return write


def edit_config(folder, edit):
    values = json.loads((folder / "config.json").read_text())
    edit(values)
    (folder / "config.json").write_text(json.dumps(values))


def edit_weights(folder, edit):
    path = folder / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(weights)
    save_file(weights, path)


def module_of(folder):
    return load_model(folder, device="cpu", model_impl="transformers").model.module


def rope_of(folder):
    return module_of(folder).config.get_text_config().rope_parameters


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_with_a_byte_order_mark(save, encoding):
    path = save(rms_norm_eps=0.25) / "config.json"
    path.write_text(path.read_text(), encoding=encoding)
    assert module_of(path.parent).config.rms_norm_eps == 0.25


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_neox"])
def test_a_pasted_rope_scaling_keeps_the_base_and_the_rotated_share(save, model_type):
    share = {"partial_rotary_factor": 0.5} if model_type == "gpt_neox" else {}
    saved = {"rope_theta": 777.0} | share
    folder = save(model_type, {"rope_scaling": YARN}, rope_parameters=dict(saved))
    assert rope_of(folder) == saved | YARN


def test_a_rope_scaling_that_is_pasted_beside_blocks_for_each_layer_type(save):
    folder = save("olmo3", {"rope_scaling": {"type": "yarn", **SCALING}})
    assert rope_of(folder)["full_attention"]["rope_type"] == "yarn"


def test_a_rope_scaling_that_is_pasted_into_a_multimodal_config(tmp_path):
    text = {"rope_parameters": {"rope_theta": 777.0}}
    config = tiny_config(transformers.CONFIG_MAPPING["mistral3"], text_config=text)
    build(transformers.AutoModelForImageTextToText, config).save_pretrained(tmp_path)
    edit_config(tmp_path, lambda values: values.update(rope_scaling=YARN))
    with pytest.warns(RuntimeWarning, match=r"rope_scaling in \S*config.json: rope_type.* ignored"):
        assert rope_of(tmp_path)["rope_type"] == "default"
    edit_config(tmp_path, lambda values: values["text_config"].update(rope_scaling=YARN))
    assert rope_of(tmp_path) == YARN | {"rope_theta": 777.0}


@pytest.mark.parametrize(
    ("edits", "named"),
    [
        ({"rope_theta": 5.0}, "rope_theta will be ignored"),
        ({"rope_scalling": YARN}, "did you mean rope_scaling"),
        ({"rope_scaling": {"factor": 2.0}}, "factor will be ignored"),
        (
            {"rope_scaling": YARN, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
            "rope_parameters in .*: rope_type, factor will be ignored",
        ),
        ({"dtype": "bf16"}, "dtype is 'bf16'"),
    ],
)
def test_a_key_that_has_no_effect_gets_a_warning(save, edits, named):
    with pytest.warns(RuntimeWarning, match=named):
        module_of(save(edits=edits))


@pytest.mark.parametrize(
    ("model_type", "edits", "named"),
    [
        ("olmo2", {"rope_parameters": {"rope_theta": 0}}, "rope_theta"),
        ("olmo2", {"rope_parameters": {"rope_theta": "1e4"}}, "rope_theta"),
        ("olmo2", {"rope_scaling": "yarn"}, "rope_scaling"),
        ("olmo2", {"configuration_files": ["config.4.0.json"]}, "configuration_files"),
        ("olmo2", {"rope_scaling": {"rope_type": "yarm"}}, "rope_scaling.*yarm"),
        ("olmo2", {"hidden_act": "SILU"}, "hidden_act.*SILU"),
        ("gpt2", {"rope_scaling": YARN}, "rope_scaling"),
    ],
)
def test_a_key_that_cannot_be_followed_is_refused(save, model_type, edits, named):
    folder = save(model_type, edits)
    with pytest.raises(CheckpointError, match=named) as raised:
        module_of(folder)
    assert str(folder / "config.json") in str(raised.value)


def test_no_kernel_is_fetched_from_the_hub(save):
    edits = {"attn_implementation": "flash_attention_2", "experts_implementation": "eager"}
    model = load_model(save("qwen3_moe", edits), device="cpu", model_impl="transformers").model
    assert not model.module.use_kernels
    assert model.module.config._experts_implementation != "eager"


@pytest.mark.parametrize("trust", [False, None])
def test_code_that_is_not_trusted_is_passed_over_for_transformers_own(save, trust):
    auto_map = {"AutoConfig": "theirs.Config", "AutoModelForCausalLM": "theirs.Model"}
    folder = save(edits={"auto_map": auto_map})
    (folder / "theirs.py").write_text("raise SystemExit('it ran')")
    module = load_model(folder, device="cpu", trust_remote_code=trust).model.module
    assert type(module) is transformers.Olmo2ForCausalLM


def test_a_scale_that_follows_the_longest_position_sets_the_limit(save):
    rope = YARN | {"rope_theta": 100.0, "short_mscale": 1.0, "long_mscale": 1.5}
    folder = save("phimoe", {"rope_parameters": rope}, max_position_embeddings=128)
    assert load_model(folder, device="cpu").model.max_model_len == 32


def test_a_tied_head(save):
    folder = save(tie_word_embeddings=True)
    edit_weights(folder, lambda weights: weights.update({"lm_head.weight": weights.pop(EMBEDDING)}))
    module = module_of(folder)
    assert module.lm_head.weight is module.model.embed_tokens.weight
    edit_weights(folder, lambda weights: weights.update({EMBEDDING: weights["lm_head.weight"] * 2}))
    with pytest.warns(RuntimeWarning, match=r"tie_word_embeddings, but lm_head\.weight differs"):
        module = module_of(folder)
    assert torch.equal(module.lm_head.weight * 2, module.model.embed_tokens.weight)


@pytest.mark.parametrize("expert", [0, 3])
def test_a_missing_part_of_an_expert_is_named(save, expert):
    folder, name = save("qwen3_moe"), f"model.layers.1.mlp.experts.{expert}.up_proj.weight"
    edit_weights(folder, lambda weights: weights.pop(name))
    with pytest.raises(CheckpointError, match=f"{name} is missing"):
        module_of(folder)


def test_experts_in_a_layer_that_is_not_used_may_be_incomplete(save):
    folder, name = save("qwen3_moe"), "mtp.layers.0.mlp.experts.1.up_proj.weight"
    edit_weights(folder, lambda weights: weights.update({name: torch.ones(2)}))
    module_of(folder)


def test_a_causal_mask_that_an_older_release_saved(save):
    folder, name = save("gpt_neox"), "gpt_neox.layers.0.attention.bias"
    edit_weights(folder, lambda weights: weights.update({name: torch.ones(1, 1, 8, 8).bool()}))
    module_of(folder)
