"""Tokenizer files as people save, copy and edit them."""

import base64
import json

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from pagedkv.engine.model import load_model
from pagedkv.errors import CheckpointError

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

TEXT = "Steps:\n\n1. Go é"
TEMPLATE = "{% for m in messages %}{{ m.content }}é\n{{ eos_token }}{% endfor %}"
MESSAGES = [{"role": "user", "content": "hi"}]
VOCABULARY = {s: i for i, s in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"])}
TEXT_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
]


@pytest.fixture
def backend():
    """Like SmolLM2's, and with a normaliser and a BOS that no class would choose."""
    backend = Tokenizer(models.BPE(VOCABULARY, [("Ċ", "Ċ")]))
    backend.normalizer = normalizers.NFD()
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", "<|endoftext|>"])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 257)])
    return backend


@pytest.fixture
def folder(write_config, backend):
    folder = write_config(vocab_size=300)
    backend.save(str(folder / "tokenizer.json"))
    configure(folder)
    (folder / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    (folder / "generation_config.json").write_text('{"eos_token_id": 9}')
    (folder / "chat_template.jinja").write_text(TEMPLATE, encoding="utf-8")
    return folder


def configure(folder, **settings):
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def load(folder):
    return load_model(folder, device="cpu", load_format="dummy")


@pytest.mark.parametrize(
    "name", ["GPT2Tokenizer", "Qwen2TokenizerFast", "LlamaTokenizer", "CustomTokenizer", None]
)
def test_tokenizer_json_decides_whatever_class_is_named(folder, backend, name):
    configure(folder, tokenizer_class=name)
    tokenizer = load(folder).tokenizer
    token_ids = tokenizer.encode(TEXT)
    assert token_ids == backend.encode(TEXT).ids
    assert tokenizer.decode(token_ids) == "<s>Steps:\n\n1. Go e\u0301"
    assert tokenizer.name_or_path == str(folder)


@pytest.mark.parametrize(
    ("settings", "eos"),
    [
        ({"tokenizer_class": "LlamaTokenizerFast"}, "</s>"),
        ({"tokenizer_class": "GPT2Tokenizer"}, "<|endoftext|>"),
        ({"tokenizer_class": "GPT2Tokenizer", "eos_token": "</s>"}, "</s>"),
        ({"tokenizer_class": "GPT2Tokenizer", "eos_token": None}, None),
    ],
)
def test_the_class_still_names_the_special_tokens(folder, settings, eos):
    (folder / "special_tokens_map.json").unlink()
    configure(folder, **settings)
    tokenizer = load(folder).tokenizer
    assert (tokenizer.eos_token, len(tokenizer)) == (eos, 260)


def test_truncation_and_padding_from_training_are_dropped(folder, backend):
    expected = backend.encode(TEXT).ids
    backend.enable_truncation(4)
    backend.enable_padding(length=64, pad_token="</s>", pad_id=258)
    backend.save(str(folder / "tokenizer.json"))
    assert load(folder).tokenizer.backend_tokenizer.encode(TEXT).ids == expected


@pytest.mark.parametrize("name", TEXT_FILES)
def test_a_file_saved_on_windows(folder, name):
    text = (folder / name).read_text(encoding="utf-8")
    (folder / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    loaded = load(folder)
    assert loaded.tokenizer.apply_chat_template(MESSAGES, tokenize=False) == "hié\n</s>"
    assert loaded.eos_token_ids == (2, 9, 258)


@pytest.mark.parametrize("damage", ["broken link", "folder", "not text"])
@pytest.mark.parametrize("name", TEXT_FILES)
def test_an_unreadable_file_is_not_absent(folder, name, damage):
    path = folder / name
    path.unlink()
    if damage == "broken link":
        path.symlink_to("../../blobs/0123")
    elif damage == "folder":
        path.mkdir()
    else:
        path.write_bytes(b"{\xe9}")
    with pytest.raises(CheckpointError, match=f"/{name}"):
        load(folder)


def test_named_templates(folder):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("tools", encoding="utf-8-sig")
    (folder / "additional_chat_templates/._tool_use.jinja").write_bytes(b"\0\5\x16\7\xb0")
    assert load(folder).tokenizer.chat_template == {"default": TEMPLATE, "tool_use": "tools"}


def test_an_unreadable_folder_of_templates_is_not_absent(folder):
    (folder / "additional_chat_templates").symlink_to("../gone")
    with pytest.raises(CheckpointError, match="additional_chat_templates"):
        load(folder)


def test_a_token_renamed_in_only_one_file_is_refused(folder):
    configure(folder, added_tokens_decoder={"259": {"content": "<think>", "special": True}})
    with pytest.raises(CheckpointError, match=r"added_tokens_decoder.*<think>.*259"):
        load(folder)


@pytest.mark.parametrize(("key", "value"), [("add_bos_token", False), ("add_eos_token", True)])
def test_an_overruled_setting_gets_a_warning(folder, backend, key, value):
    configure(folder, bos_token="<s>", **{key: not value})
    load(folder)
    configure(folder, bos_token="<s>", **{key: value})
    with pytest.warns(RuntimeWarning, match=f"{key} is ignored"):
        assert load(folder).tokenizer.encode(TEXT) == backend.encode(TEXT).ids


def test_vocabulary_and_merges(folder):
    (folder / "tokenizer.json").unlink()
    configure(folder, tokenizer_class="GPT2Tokenizer")
    (folder / "vocab.json").write_text(json.dumps(VOCABULARY), encoding="utf-8-sig")
    with pytest.raises(CheckpointError, match=r"merges\.txt"):
        load(folder)
    (folder / "merges.txt").write_text("#version: 0.2\nĊ Ċ\n", encoding="utf-8-sig", newline="\r\n")
    assert load(folder).tokenizer.encode("\n\n") == [256]


@pytest.fixture
def mistral(folder, write_config):
    pieces = [*(bytes([byte]) for byte in range(256)), b"hi"]
    specials = ["<unk>", "<s>", "</s>", "<pad>"]
    tekken = {
        "config": {"pattern": r"\S+|\s+", "default_num_special_tokens": 4, "version": "v7"},
        "vocab": [{"token_bytes": base64.b64encode(piece).decode()} for piece in pieces],
        "special_tokens": [{"rank": i, "token_str": token} for i, token in enumerate(specials)],
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))
    configure(folder, tokenizer_class="LlamaTokenizer")
    return write_config("mistral", vocab_size=300)


def test_tokenizer_json_comes_before_tekken_json(mistral, backend):
    assert load(mistral).tokenizer.backend_tokenizer.encode(TEXT).ids == backend.encode(TEXT).ids


def test_tekken_json_alone(mistral):
    (mistral / "tokenizer.json").unlink()
    tokenizer = load(mistral).tokenizer
    assert tokenizer.encode("hi !") == [1, 4 + 256, 4 + ord(" "), 4 + ord("!")]
    assert tokenizer.chat_template == TEMPLATE
