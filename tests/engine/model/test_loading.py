import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from pagedkv.engine.model import load_model, read_sampling_defaults
from pagedkv.engine.model.config import read_config
from pagedkv.engine.model.settings import Settings
from pagedkv.errors import CheckpointError, InvalidArgumentError
from tests.engine.model.dense import dense_logits

UP = "model.layers.1.mlp.up_proj.weight"
INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def toy():
    return load_model("toy", device="cpu")


class OwnModel(torch.nn.Linear):
    num_layers, num_heads, num_kv_heads, head_dim, vocab_size, max_model_len = 1, 4, 2, 8, 300, 64

    def __init__(self, **attributes):
        super().__init__(2, 2, dtype=torch.float16)
        vars(self).update(attributes)

    def compute_logits(self, hidden):
        return hidden


def test_toy_is_the_same_every_time_and_leaves_the_global_seed_alone(toy, device):
    state = torch.get_rng_state()
    again = load_model("toy", device=device, seed=5)
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(dense_logits(again), dense_logits(toy), atol=1e-4, rtol=0)
    assert (toy.model.vocab_size, toy.eos_token_ids) == (257, (256,))


def test_toy_depends_on_its_context(toy):
    first, second = (dense_logits(toy, torch.tensor([start, 5, 9]))[-1] for start in (1, 2))
    assert (first - second).abs().max() > 0.5


def test_toy_tokens_are_bytes(toy):
    text = "".join(map(chr, range(0x800))) + " 漢字 🙂 <|end|> ."
    assert toy.tokenizer.encode(text) == list(text.encode())
    assert toy.tokenizer.decode(list(text.encode())) == text
    assert toy.tokenizer.decode([104, 256], skip_special_tokens=True) == "h"


def test_toy_has_a_chat_template(toy):
    messages = [{"role": "user", "content": "hi"}]
    text = toy.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert text == "user: hi\nassistant: "


def test_dummy_weights_follow_the_seed(write_config, device):
    folder = write_config("qwen2")
    first, same, other = (
        dense_logits(load_model(folder, device=device, load_format="dummy", seed=seed))
        for seed in (1, 1, 2)
    )
    assert first.isfinite().all()
    assert torch.equal(first, same)
    assert not torch.equal(first, other)


def test_transformers_is_imported_only_for_a_tokenizer_and_never_its_models(write_config):
    program = f"""
import sys
from pagedkv.engine.model import load_model
folder = {str(write_config())!r}
assert load_model(folder, device="cpu", load_format="dummy").tokenizer is None
assert "transformers" not in sys.modules
assert not {{"pagedkv.engine.experts", "pagedkv.engine.quantization"}} & sys.modules.keys()
load_model("toy", device="cpu").tokenizer.save_pretrained(folder)
assert load_model(folder, device="cpu", load_format="dummy").tokenizer.encode("a") == [97]
assert "transformers.modeling_utils" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[3], check=True)


def test_every_eos_id_counts(write_config):
    folder = write_config(vocab_size=300, eos_token_id=[7, 8, -1, 300])
    (folder / "generation_config.json").write_text('{"eos_token_id": [8, 9]}')
    with pytest.warns(RuntimeWarning, match=r"EOS ids \[-1, 300\] .* vocabulary of 300"):
        loaded = load_model(folder, tokenizer="toy", load_format="dummy")
    assert loaded.eos_token_ids == (7, 8, 9, 256)


def test_sampling_defaults(write_config, toy):
    folder = write_config()
    assert read_sampling_defaults(toy) == {}
    assert read_sampling_defaults(load_model(folder, load_format="dummy")) == {}
    expected = {"temperature": 0.6, "top_k": 20, "min_p": 0, "max_new_tokens": 64}
    others = {"top_p": None, "do_sample": True, "pad_token_id": 0}
    (folder / "generation_config.json").write_text(json.dumps(expected | others))
    assert read_sampling_defaults(load_model(folder, load_format="dummy")) == expected


@pytest.mark.parametrize(("key", "value"), [("top_p", 95), ("temperature", "1"), ("top_k", 0.5)])
def test_a_bad_sampling_default_is_refused_only_when_it_is_wanted(write_config, key, value):
    folder = write_config()
    (folder / "generation_config.json").write_text(json.dumps({key: value}))
    loaded = load_model(folder, load_format="dummy")
    with pytest.raises(CheckpointError, match=f"generation_config.json: {key}"):
        read_sampling_defaults(loaded)


def test_auto_dtype(write_config, device):
    loaded = load_model(write_config(torch_dtype="float16"), device=device, load_format="dummy")
    expected = torch.float32 if device.type == "cpu" else torch.float16
    assert loaded.dtype == loaded.model.weights.embedding.dtype == expected


@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_other_names_of_the_stored_dtype(write_config, key):
    def stored(name):
        return read_config(Settings.read(write_config(**{key: name}) / "config.json")).dtype

    assert stored("half") == stored("torch.float16") == torch.float16
    assert stored("float") == torch.float32
    with pytest.warns(RuntimeWarning, match=f"config.json: {key} is 'fp16'"):
        assert stored("fp16") == torch.bfloat16


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_type": "gpt9", "architectures": ["GPT9LMHeadModel"]}, "GPT9LMHeadModel"),
        ({"model_type": "t5"}, "t5"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"per_layer_config": {"1": {"sliding_window": 4}}}, "per_layer_config"),
        ({"is_causal": False}, "is_causal"),
        ({"transformers_weights": "tuned.safetensors"}, "transformers_weights"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"rope_parameters": {"rope_type": "new"}}, "rope_type.*new"),
        ({"rope_parameters": {"full_attention": {}}}, "differs by layer"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ({"rope_scaling": "yarn"}, "rope_scaling"),
        ({"rope_theta": float("nan")}, "rope_theta"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_size": None}, "hidden_size.*missing"),
        ({"num_hidden_layers": "2"}, "num_hidden_layers"),
        ({"num_key_value_heads": 4}, "num_attention_heads"),
        ({"head_dim": 7}, "head_dim"),
        ({"tie_word_embeddings": "no"}, "tie_word_embeddings"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
        ({"model_type": "mistral", "layer_types": ["linear_attention"] * 2}, "layer_types"),
    ],
)
def test_unsupported_config_is_refused_by_name(write_config, settings, named):
    with pytest.raises(CheckpointError, match=named):
        load_model(write_config(**settings), load_format="dummy")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({UP: None}, f"{UP} is missing"),
        ({"lm_head.weight": None}, "lm_head.weight is missing"),
        ({UP: torch.zeros(1, 48)}, rf"{UP} has shape \[1, 48\]"),
        ({UP: torch.zeros(80, 48, dtype=torch.int8)}, f"{UP} is I8"),
        ({"model.layers.0.mlp.up_proj.bias": torch.zeros(80)}, "up_proj.bias"),
    ],
)
def test_wrong_weight_is_refused_by_name(save_checkpoint, tmp_path, change, named):
    save_checkpoint()
    weights = load_file(tmp_path / "model.safetensors") | change
    weights = {name: tensor.clone() for name, tensor in weights.items() if tensor is not None}
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=named):
        load_model(tmp_path)


def test_config_may_use_only_the_first_layers(save_checkpoint, write_config):
    save_checkpoint()
    assert load_model(write_config(num_hidden_layers=1)).model.num_layers == 1


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("config.json", "remove"),
        ("config.json", "truncate"),
        ("generation_config.json", "truncate"),
        (INDEX, "remove"),
        (INDEX, "truncate"),
        ("model-00002-*", "remove"),
        ("model-00002-*", "truncate"),
        ("tokenizer.json", "truncate"),
        ("tokenizer_config.json", "truncate"),
    ],
)
def test_damaged_file(save_checkpoint, toy, tmp_path, pattern, damage):
    save_checkpoint(max_shard_size="60KB")
    toy.tokenizer.save_pretrained(tmp_path)
    [path] = tmp_path.glob(pattern)
    if damage == "remove":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(CheckpointError, match=path.name):
        load_model(tmp_path)


def test_index_may_not_point_outside_its_folder(write_config):
    folder = write_config()
    (folder / INDEX).write_text(json.dumps({"weight_map": {UP: "../model.safetensors"}}))
    with pytest.raises(CheckpointError, match="same folder"):
        load_model(folder)


@pytest.fixture
def hub(monkeypatch, tmp_path, tmp_path_factory):
    """A hub whose one model, "some/model", is `tmp_path`. Returns the local snapshot."""
    snapshot = tmp_path_factory.mktemp("snapshot")

    def download(name, *, revision, allow_patterns, tqdm_class):
        if name != "some/model" or revision not in (None, snapshot.name):
            raise OSError("404 Not Found\nRequest id: 1")
        for pattern in allow_patterns:
            for path in tmp_path.glob(pattern):
                shutil.copy(path, snapshot)
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    return snapshot


def test_hub_fetches_only_the_weights_it_needs(hub, save_checkpoint, tmp_path):
    save_checkpoint(max_shard_size="60KB")
    shards = {path.name for path in tmp_path.glob("*.safetensors")}
    (tmp_path / "consolidated.safetensors").touch()
    load_model("some/model", load_format="dummy")
    assert not list(hub.glob("*.safetensors"))
    load_model("some/model")
    assert {path.name for path in hub.glob("*.safetensors")} == shards


def test_a_hub_model_that_was_uploaded_whole_over_its_shards(hub, save_checkpoint, tmp_path):
    expected = save_checkpoint().model.norm.weight
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {UP: "deleted.safetensors"}}))
    loaded = load_model("some/model", device="cpu")
    assert torch.equal(loaded.model.weights.final_norm.weight, expected)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"model": "other/model"}, "'other/model'.*404 Not Found$"),
        ({"model": "some/model", "revision": "v2"}, "revision 'v2'"),
        ({"model": "./no/such/folder"}, "neither a folder nor a hub name"),
        ({"model": ""}, "neither a folder nor a hub name"),
        ({"model": __file__}, "is a file"),
        ({"model": None}, "model must be"),
        ({"dtype": "int8"}, "dtype"),
        ({"dtype": torch.float64}, "dtype"),
        ({"load_format": "gguf"}, "load_format"),
        ({"revision": 3}, "revision"),
        ({"tokenizer": 3}, "tokenizer"),
        ({"tokenizer": "some/model"}, "tokenizer 'some/model' has none of"),
        ({"model": OwnModel(head_dim=0)}, "head_dim"),
        ({"model": OwnModel(num_kv_heads=3)}, "num_kv_heads"),
        ({"model": OwnModel(eos_token_ids=3)}, "eos_token_ids"),
        ({"model": OwnModel(), "dtype": "float32"}, "dtype"),
    ],
)
def test_bad_argument_is_named(hub, arguments, named):
    with pytest.raises(InvalidArgumentError, match=named):
        load_model(**{"model": "toy"} | arguments)


def test_own_model_stays_as_it_is():
    model = OwnModel(eos_token_ids=[3], tokenizer="toy")
    with pytest.warns(RuntimeWarning, match="could not be checked"):  # it cannot run
        loaded = load_model(model)
    assert loaded.model is model
    assert (loaded.device.type, loaded.dtype) == ("cpu", torch.float16)
    assert loaded.eos_token_ids == (3, 256)


def test_names_without_their_prefix_are_given_as_the_cause(save_checkpoint, tmp_path):
    save_checkpoint()
    tensors = load_file(path := tmp_path / "model.safetensors")
    save_file({name.removeprefix("model."): each.clone() for name, each in tensors.items()}, path)
    with pytest.raises(CheckpointError, match=r"without 'model\.'.*model_impl='transformers'"):
        load_model(tmp_path)
