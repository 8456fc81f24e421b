"""`export_kv` and `import_kv`."""

import json
import shutil
import stat
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from pagedkv import LLM, SamplingParams
from pagedkv.engine.kv import files
from pagedkv.engine.model import toy
from pagedkv.engine.model_tensors import named_weights
from pagedkv.errors import KVFileError, OutOfBlocksError
from tests.engine.kv.helpers import HOST, churn, sources, start
from tests.engine.layered import Layered, generate_and_check, text
from tests.engine.test_layer_kinds import MODELS
from tests.engine.test_llm import assert_idle, generate, make, tokens

KEPT = Path(__file__).with_name("format-1.safetensors")
KEPT_PROMPT = {"prompt_token_ids": list(b"A file of format 1"), "cache_salt": "tenant"}


def with_exact_weights(**options):
    """The toy, with weights that are the same bits on any machine and in any release of torch."""
    llm = make(**options)
    weights = named_weights(llm.llm_engine._runner._model)
    llm.load_weights(
        (name, ((torch.arange(weight.numel()) + len(name)) ** 2 % 251 - 125).view_as(weight) / 128)
        for name, weight in weights.items()
    )
    return llm


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path = tmp_path_factory.mktemp("kv") / "prefix.safetensors"
    assert make().export_kv(text(21), path) == 20
    return path


def test_the_kept_file_of_format_1_opens():
    llm, params = with_exact_weights(), SamplingParams(temperature=0, logprobs=0)
    assert llm.import_kv(KEPT) == 16
    [ours], [right] = (generate(each, KEPT_PROMPT, params) for each in (llm, with_exact_weights()))
    assert (ours.num_cached_tokens, tokens([ours])) == (16, tokens([right]))
    assert ours.outputs[0].cumulative_logprob == pytest.approx(
        right.outputs[0].cumulative_logprob, abs=1e-3
    )
    assert llm.count_cached_tokens(KEPT_PROMPT["prompt_token_ids"]) == 0  # it has another salt


@pytest.mark.parametrize("length", [20, 22])
@pytest.mark.parametrize("name", MODELS)
def test_another_engine_goes_on_from_a_file(name, length, tmp_path):
    model, prompt = Layered(*MODELS[name]), text(length)
    assert start(model, num_blocks=40).export_kv(prompt, tmp_path / "kv") == 20
    for asked, num_cached in (prompt, (length - 1) // 4 * 4), (prompt + text(3), 20):
        llm = start(Layered(*MODELS[name]), num_blocks=40)
        assert llm.import_kv(tmp_path / "kv") == llm.import_kv(tmp_path / "kv") == 20
        assert generate_and_check(llm, model, [asked], n=2)[0].num_cached_tokens == num_cached


@pytest.mark.parametrize("name", ["shapes", "latent", "everything"])
def test_an_fp8_cache_travels_bit_for_bit(name, tmp_path):
    first, second = (start(Layered(*MODELS[name]), kv_cache_dtype="fp8") for _ in range(2))
    first.export_kv(text(21), tmp_path / "kv")
    second.import_kv(tmp_path / "kv")
    params = SamplingParams(seed=0, logprobs=2)
    assert (
        generate(first, text(21), params)[0].outputs
        == generate(second, text(21), params)[0].outputs
    )


def test_the_block_size_may_differ_unless_a_state_is_then_missing(tmp_path):
    for name in "shapes", "hybrid":
        start(Layered(*MODELS[name])).export_kv(text(30), tmp_path / name)
    model = Layered(*MODELS["shapes"])
    llm = start(model, block_size=8)
    assert llm.import_kv(tmp_path / "shapes") == 24
    assert generate_and_check(llm, model, [text(30)])[0].num_cached_tokens == 24
    with pytest.raises(KVFileError, match="block_size 8"):
        start(Layered(*MODELS["hybrid"]), block_size=8).import_kv(tmp_path / "hybrid")


def test_files_and_tiers_work_together(exported, tmp_path):
    llm = make(**HOST)
    churn(llm)
    llm.import_kv(exported)
    churn(llm)
    before = llm.stats().num_host_cached_tokens
    llm.export_kv(text(21), tmp_path / "kv")
    assert llm.stats().num_host_cached_tokens - before == 20
    assert (
        files.read(tmp_path / "kv")
        .tensors["layers.1.key"]
        .equal(load_file(exported)["layers.1.key"])
    )
    assert sources(generate(llm, text(21))[0]) == (20, 0, 0)


def test_a_prompt_with_no_whole_block_gives_an_empty_file(tmp_path):
    llm = start(Layered(*MODELS["everything"]))
    assert llm.export_kv([1, 2], tmp_path / "kv") == llm.import_kv(tmp_path / "kv") == 0


def test_a_foreign_file_is_refused_with_the_cause(exported, tmp_path):
    tuned = make()
    tuned.load_weights({"model.layers.1.self_attn.q_norm.weight": torch.full([16], 1.001)})
    others = [
        (tuned, "other weights"),
        (make(kv_cache_dtype="fp8"), "kv_cache_dtype float32, but here it is float8_e4m3fn"),
        (make(dtype="bfloat16"), "with dtype float32"),
        (start(Layered(*MODELS["shapes"])), "other layers"),
    ]
    for change in {"rope_theta": 500}, {"rms_norm_eps": 1e-3}:
        (tmp_path / "config.json").write_text(json.dumps(toy.CONFIG.values | change))
        llm = make(tmp_path, load_format="dummy")
        llm.load_weights(named_weights(make().llm_engine._runner._model))
        others.append((llm, "another config"))
    for llm, cause in others:
        with pytest.raises(KVFileError, match=cause):
            llm.import_kv(exported)
        assert llm.count_cached_tokens(text(21)) == 0


def test_a_damaged_file_is_refused_with_the_cause(exported, tmp_path):
    llm, good, path = make(), exported.read_bytes(), tmp_path / "kv"
    pin = llm.pin(text(8, 1))

    def refuses(cause):
        with pytest.raises(KVFileError, match=cause):
            llm.import_kv(path)

    refuses("does not exist")
    for data in b"", b"hello", good[:100], good[:-1], good + b"\0":
        path.write_bytes(data)
        refuses("damaged")
    for at in range(0, len(good), 97):
        path.write_bytes(good[:at] + bytes([good[at] ^ 4]) + good[at + 1 :])
        refuses("damaged|not one from export_kv|format version")
    torch.save({"a": 1}, path)
    refuses("no safetensors file")
    save_file({"a": torch.ones(1)}, path)
    refuses("not one from export_kv")
    with safe_open(exported, "pt") as file:
        save_file(load_file(exported), path, file.metadata() | {"version": "2"})
    refuses("format version 2")
    saved = files.read(exported)
    for name, tensor in (
        ("layers.0.key", torch.ones(20, 2, 8)),
        ("token_ids", -torch.ones(20).long()),
    ):
        files.write(saved._replace(tensors=saved.tensors | {name: tensor}), path)
        refuses("damaged")
    assert (llm.count_cached_tokens(text(21)), pin.active) == (0, True)


def test_a_file_that_does_not_fit_is_refused(exported):
    llm = make(num_blocks=4)
    with pytest.raises(OutOfBlocksError, match="needs 5 blocks, but 4 of 4"):
        llm.import_kv(exported)
    assert_idle(llm)


def test_a_file_is_private_and_appears_whole_or_not_at_all(exported, tmp_path, monkeypatch):
    assert stat.S_IMODE(exported.stat().st_mode) == 0o600
    llm, path = make(), shutil.copy(exported, tmp_path / "kv")

    def fill_the_disk(tensors, partial, metadata):
        partial.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(files, "save_file", fill_the_disk)
    with pytest.raises(KVFileError, match="No space left"):
        llm.export_kv(text(30), path)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], exported.read_bytes())
    for bad in tmp_path, tmp_path / "no" / "folder", "", None:
        with pytest.raises(KVFileError):
            llm.export_kv(text(30, 1), bad)
    assert llm.count_cached_tokens(text(30, 1)) == 0


@pytest.mark.slow
def test_a_checkpoint_on_the_transformers_route_is_known_wherever_it_lies(tmp_path):
    import transformers

    config = transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=40, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    first, second = (make(tmp_path / name) for name in "ab")
    first.export_kv(text(21), tmp_path / "kv")
    assert second.import_kv(tmp_path / "kv") == 20
    assert tokens(generate(first, text(21))) == tokens(generate(second, text(21)))

    settings = json.loads((tmp_path / "b" / "config.json").read_text())
    settings["scale_attn_by_inverse_layer_idx"] = True
    (tmp_path / "b" / "config.json").write_text(json.dumps(settings))
    with pytest.raises(KVFileError, match="another config"):
        LLM(tmp_path / "b", device="cpu").import_kv(tmp_path / "kv")
    stored = load_file(tmp_path / "a" / "model.safetensors")
    second.load_weights({"h.1.ln_1.bias": stored["transformer.h.1.ln_1.bias"] + 1})
    with pytest.raises(KVFileError, match="other weights"):
        second.import_kv(tmp_path / "kv")
