"""What the transformers route takes, and what it refuses by name."""

import json
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from bench.architectures.compare import ENGINE, TOLERANCE, compare
from bench.architectures.tiny import tiny_model
from pagedkv import LLM
from pagedkv.engine.model import load_model, read_sampling_defaults
from pagedkv.engine.model.decoder import Decoder
from pagedkv.engine.model.from_transformers.syncs import find_sync
from pagedkv.engine.model.toy import make_tokenizer
from pagedkv.errors import CheckpointError, InvalidArgumentError

UP = "model.layers.1.mlp.up_proj.weight"
REMOTE_CODE = """
from transformers import Olmo2Config, Olmo2ForCausalLM

class TheirConfig(Olmo2Config):
    model_type = "theirs"

class TheirForCausalLM(Olmo2ForCausalLM):
    config_class = TheirConfig
"""


@pytest.fixture
def olmo():
    return tiny_model("olmo2", num_hidden_layers=2)


@pytest.fixture
def folder(olmo, tmp_path):
    olmo.save_pretrained(tmp_path)
    return tmp_path


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_model_impl_chooses_the_code(save_checkpoint, tmp_path, olmo):
    save_checkpoint()
    for model_impl, is_native in ("auto", True), ("native", True), ("transformers", False):
        assert isinstance(load_model(tmp_path, model_impl=model_impl).model, Decoder) == is_native
    olmo.save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match=r"Olmo2ForCausalLM.*no native decoder"):
        LLM(tmp_path, model_impl="native")
    for model, model_impl in (olmo, "native"), ("toy", "transformers"), ("toy", "onnx"):
        with pytest.raises(InvalidArgumentError, match="model_impl"):
            LLM(model, model_impl=model_impl)


@pytest.mark.slow
def test_the_native_decoder_imports_none_of_it(write_config):
    program = (
        "import sys; from pagedkv import LLM; LLM(sys.argv[1], load_format='dummy', device='cpu');"
        "print([name for name in sys.modules if 'transformers' in name or 'model.check.' in name"
        " or 'engine.recurrent' in name])"
    )
    assert subprocess.check_output([sys.executable, "-c", program, write_config()]).strip() == b"[]"


def test_an_object_stays_its_owners(olmo):
    olmo.set_attn_implementation("sdpa")
    llm = LLM(olmo.train(), num_blocks=64, **ENGINE)
    assert (olmo.training, olmo.config._attn_implementation) == (True, "sdpa")
    tokens = torch.arange(3, 9)[None]
    olmo(tokens, labels=tokens).loss.backward()
    torch.optim.SGD(olmo.parameters(), lr=0.1).step()
    assert compare(llm, olmo.eval()).error < TOLERANCE


@pytest.mark.parametrize("compiled", ["forward", "the body's forward", "the model"])
def test_a_compiled_object_runs_as_the_plain_one(olmo, compiled):
    given, module = olmo, olmo if compiled == "forward" else olmo.model
    if compiled == "the model":
        given = torch.compile(olmo, backend="eager")
    else:
        module.forward = torch.compile(module.forward, backend="eager")
    forward = module.forward
    llm = LLM(given, num_blocks=256, **ENGINE)
    assert module.forward == forward
    assert compare(llm, tiny_model("olmo2", num_hidden_layers=2)).error < TOLERANCE


def test_the_tokenizer_and_the_generation_config_are_read(folder):
    make_tokenizer().save_pretrained(folder)
    (folder / "generation_config.json").write_text(
        '{"eos_token_id": [7], "top_k": 3, "do_sample": true}'
    )
    for model in folder, transformers.AutoModelForCausalLM.from_pretrained(folder):
        loaded = load_model(model)
        assert loaded.tokenizer.encode("a") == [97]
        assert loaded.eos_token_ids == (2, 7)
        assert read_sampling_defaults(loaded) == {"top_k": 3}


def test_a_loaded_model_no_longer_reads_its_files(folder, olmo):
    llm = LLM(folder, num_blocks=64, device="cpu", **ENGINE)
    path = folder / "model.safetensors"
    path.write_bytes(bytes(path.stat().st_size))
    assert compare(llm, olmo).error < TOLERANCE


def test_dummy_weights_come_from_the_seed(folder):
    (folder / "model.safetensors").unlink()
    random_state = torch.get_rng_state()
    models = [load_model(folder, load_format="dummy", seed=seed).model for seed in (1, 1, 2)]
    first, same, other = (model.module.lm_head.weight for model in models)
    assert torch.equal(first, same)
    assert not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({UP: None}, f"{UP} is missing"),
        ({"lm_head.weight": None}, "lm_head.weight is missing"),
        ({UP: torch.zeros(1, 64)}, rf"{UP} has shape \[1, 64\]"),
        ({UP: torch.zeros(48, 64, dtype=torch.int8)}, f"{UP} is I8"),
        ({UP: torch.zeros(48, 64, dtype=torch.float8_e4m3fn)}, f"{UP} is F8"),
        ({"model.layers.0.mlp.up_proj.bias": torch.zeros(48)}, "up_proj.bias"),
    ],
)
def test_a_wrong_weight(folder, change, named):
    weights = load_file(folder / "model.safetensors") | change
    weights = {name: tensor.clone() for name, tensor in weights.items() if tensor is not None}
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(CheckpointError, match=named):
        load_model(folder)


def test_a_missing_expert(tmp_path):
    tiny_model("qwen3_moe", num_hidden_layers=1).save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    kept = {name: tensor.clone() for name, tensor in weights.items() if "experts.2." not in name}
    save_file(kept, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match="experts"):
        load_model(tmp_path)


def test_weights_that_are_damaged_or_pickled(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(CheckpointError, match=r"model\.safetensors is damaged"):
        load_model(folder)
    path.rename(folder / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match="other weight formats"):
        load_model(folder)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"quantization_config": {"quant_method": "mxfp4"}}, "quantization_config.*mxfp4"),
        ({"text_config": {"quantization_config": {"bits": 4}}}, "quantization_config"),
        ({"transformers_weights": "tuned.safetensors"}, "transformers_weights"),
        ({"architectures": ["Olmo2ForSequenceClassification"]}, "SequenceClassification"),
        ({"hidden_size": "wide"}, "config.json.*hidden_size"),
        ({"is_causal": False}, "Olmo2ForCausalLM is not supported"),
    ],
)
def test_a_wrong_config(folder, changes, named):
    edit_config(folder, **changes)
    with pytest.raises(CheckpointError, match=named):
        load_model(folder)


def test_a_checkpoints_code_runs_only_if_it_is_trusted(folder, olmo, monkeypatch):
    modules = folder / "modules"
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(modules))
    monkeypatch.syspath_prepend(folder)  # so that sys.path is restored
    (folder / "theirs.py").write_text(REMOTE_CODE)
    auto_map = {
        "AutoConfig": "theirs.TheirConfig",
        "AutoModelForCausalLM": "theirs.TheirForCausalLM",
    }
    edit_config(folder, model_type="theirs", architectures=["TheirForCausalLM"], auto_map=auto_map)
    with pytest.raises(CheckpointError, match="trust_remote_code=True"):
        LLM(folder)
    assert not modules.exists()
    llm = LLM(folder, trust_remote_code=True, num_blocks=64, device="cpu", **ENGINE)
    assert compare(llm, olmo).error < TOLERANCE


@pytest.mark.parametrize(
    ("model_type", "named"),
    [
        ("bloom", "none of its layers calls"),
        ("minimax", r"layers.1.self_attn \(MiniMaxLightningAttention\) mixes tokens"),
        ("doge", "DogeAttention passes an attention_mask"),
        ("deepseek_v32", "layers of the type"),
        ("bart", "place in the batch"),
        ("roberta", "its own forward pass"),
    ],
)
def test_an_architecture_that_would_be_wrong(model_type, named):
    with pytest.raises(CheckpointError, match=named):
        load_model(tiny_model(model_type))


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"position_bias": torch.zeros(1)}, "'position_bias'"),
        ({"sliding_window": 99}, "sliding_window=99"),
        ({"is_causal": False}, "not causal"),
    ],
)
def test_an_attention_argument_that_we_lack(olmo, arguments, named):
    olmo.model.layers[1].self_attn.register_forward_pre_hook(
        lambda module, args, kwargs: (args, kwargs | arguments), with_kwargs=True
    )
    with pytest.raises(CheckpointError, match=f"Olmo2Attention .*{named}"):
        load_model(olmo)


def test_an_object_that_cannot_run_as_it_is(olmo):
    with pytest.raises(InvalidArgumentError, match="the model is in"):
        load_model(olmo, dtype="float16")
    with pytest.raises(CheckpointError, match="Olmo2Model is not supported"):
        load_model(olmo.model)
    olmo.lm_head.to("meta")
    with pytest.raises(InvalidArgumentError, match="cpu, meta"):
        load_model(olmo)


def test_a_users_adapter_that_swallows_an_argument_gets_a_warning():
    def swallow(module, *tensors, scaling, attend, **_):
        q, k, v = (part[0].transpose(0, 1) for part in tensors[:3])
        return attend(module.layer_idx, q, k, v, scale=scaling)[None], None

    class Adapter:
        num_layers, num_heads, num_kv_heads, head_dim = 4, 4, 2, 16
        vocab_size, max_model_len = 128, 64

        def __init__(self, model):
            self.model, self.compute_logits = model, model.lm_head
            model.set_attn_implementation("swallow")

        def forward(self, token_ids, positions, attend):
            inputs = {"position_ids": positions[None], "use_cache": False, "attend": attend}
            return self.model.model(token_ids[None], **inputs).last_hidden_state[0]

    transformers.AttentionInterface.register("swallow", swallow)
    with pytest.warns(RuntimeWarning) as warnings:  # noqa: PT031
        load_model(Adapter(tiny_model("olmo2")))
        load_model(Adapter(tiny_model("gpt_oss")))
    [message] = (str(warning.message) for warning in warnings)
    assert "Adapter does not match the GptOssForCausalLM" in message


@pytest.mark.parametrize(
    ("step", "found"),
    [
        (lambda x: x.sum().item(), "calls item"),
        (lambda x: bool(x.max() > 1), "calls __bool__"),
        (lambda x: torch.where(x > 1), "calls where"),
        (lambda x: x[x > 1], "indexes with a mask"),
        (lambda x: x[[0, 1]], "indexes with a list"),
        (lambda x: x.repeat_interleave(x), "calls repeat_interleave"),
        (lambda x: torch.tensor(2.0, device=x.device), "calls torch.tensor"),
        (lambda x: torch.where(x > 1, x, 0).repeat_interleave(2)[x], None),
    ],
)
def test_what_a_graph_cannot_hold_is_found(step, found):
    x = torch.arange(4)
    assert find_sync(lambda: step(x), x.device) == (found and f"the model {found}")


def test_a_sync_is_blamed_on_its_module():
    assert load_model(tiny_model("jetmoe")).model.find_sync() == "JetMoeTopKGating calls tolist"
    assert load_model(tiny_model("gpt2")).model.find_sync() is None


@pytest.mark.gpu
def test_a_model_that_syncs_needs_enforce_eager(device):
    model = tiny_model("jetmoe").to(device)
    with pytest.raises(CheckpointError, match=r"JetMoeTopKGating.*enforce_eager"):
        LLM(model, num_blocks=64, **ENGINE)
    assert compare(LLM(model, num_blocks=64, enforce_eager=True, **ENGINE), model).error < TOLERANCE
