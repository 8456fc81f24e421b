"""Tokenizer files as people save, copy and edit them."""

import base64
import gc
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


@pytest.mark.parametrize("key", ["bos_token", "eos_token"])
@pytest.mark.parametrize("name", ["tokenizer_config.json", "special_tokens_map.json"])
def test_a_misspelt_special_token_gets_a_warning(folder, name, key):
    (folder / "special_tokens_map.json").unlink()
    (folder / name).write_text(json.dumps({key: "</s> "}))
    with pytest.warns(RuntimeWarning, match=f"{name}: the {key} '</s> ' is not in"):
        load(folder)


def test_a_length_given_as_text_is_refused(folder):
    configure(folder, model_max_length="8192")
    with pytest.raises(CheckpointError, match=r"tokenizer_config\.json: model_max_length"):
        load(folder)


def test_an_empty_template_gets_a_warning(folder):
    (folder / "chat_template.jinja").write_text("")
    with pytest.warns(RuntimeWarning, match=r"chat_template\.jinja is empty"):
        load(folder)


def test_a_file_that_is_no_template_gets_a_warning(folder):
    (folder / "chat_template.jinja").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.warns(RuntimeWarning, match=r"chat_template\.jinja holds no Jinja"):
        load(folder)


def test_a_template_that_its_own_file_overrules_gets_a_warning(folder):
    configure(folder, chat_template=TEMPLATE + "\n")
    load(folder)
    configure(folder, chat_template="Edited: " + TEMPLATE)
    with pytest.warns(RuntimeWarning, match=r"tokenizer_config\.json: chat_template is ignored"):
        assert load(folder).tokenizer.chat_template == TEMPLATE


def test_an_added_token_that_gets_another_id_gets_a_warning(folder):
    (folder / "added_tokens.json").write_text('{"<think>": 260}')
    assert load(folder).tokenizer.encode("<think>") == [257, 260]
    (folder / "added_tokens.json").write_text('{"<think>": 290}')
    with pytest.warns(RuntimeWarning, match=r"added_tokens\.json gives '<think>' the id 290.*260"):
        load(folder)


def test_a_damaged_tokenizer_json_is_named_alone(folder, backend):
    (folder / "tokenizer.json").write_text(backend.to_str().replace('"id":257', '"id":"257"'))
    with pytest.raises(CheckpointError, match=r'/tokenizer\.json is damaged: .*"257".*u32$'):
        load(folder)


@pytest.fixture
def merges(folder):
    """Where the merges.txt of a checkpoint without a tokenizer.json belongs."""
    (folder / "tokenizer.json").unlink()
    configure(folder, tokenizer_class="GPT2Tokenizer")
    vocabulary = VOCABULARY | {"##": 257, "</s>": 258}
    (folder / "vocab.json").write_text(json.dumps(vocabulary), encoding="utf-8-sig")
    return folder / "merges.txt"


@pytest.mark.parametrize("header", ["#version: 0.2\n", ""])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", " \n", "\n \t\n\n"])
def test_vocabulary_and_merges(merges, header, line_end):
    merges.write_bytes(f"{header}Ċ Ċ\n# #\n".replace("\n", line_end).encode("utf-8-sig"))
    assert load(merges.parent).tokenizer.encode("##\n\n") == [257, 256]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, ": No such file"),
        ("", " is empty"),
        ("#version: 0.2\n", " is empty"),
        ("Ċ Ċ\n#", ", line 2"),
        ("Ċ Ċ\n\na b", ", line 3"),
    ],
)
def test_damaged_merges_are_refused(merges, text, message):
    if text is not None:
        merges.write_text(text, encoding="utf-8")
    with pytest.raises(CheckpointError, match=rf"merges\.txt{message}"):
        load(merges.parent)


@pytest.mark.parametrize("token_id", [None, "258", True])
def test_a_vocabularys_id_that_is_no_integer_is_refused(merges, token_id):
    merges.write_text("Ċ Ċ\n", encoding="utf-8")
    merges.with_name("vocab.json").write_text(json.dumps(VOCABULARY | {"</s>": token_id}))
    with pytest.raises(CheckpointError, match=r"vocab\.json: </s> must be an integer"):
        load(merges.parent)


def test_two_tokens_with_one_id_get_a_warning(merges):
    merges.write_text("Ċ Ċ\n# #\n", encoding="utf-8")
    vocabulary = VOCABULARY | {"##": 257, "</s>": 258, "<pad>": 257}
    merges.with_name("vocab.json").write_text(json.dumps(vocabulary))
    with pytest.warns(RuntimeWarning, match=r"vocab\.json gives '##' and '<pad>' the same id, 257"):
        load(merges.parent)


def test_merges_that_are_cut_short_get_a_warning(merges):
    merges.write_text("Ċ Ċ\n", encoding="utf-8")
    with pytest.warns(RuntimeWarning, match=r"merges\.txt may be cut short.*'##'"):
        load(merges.parent)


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


@pytest.mark.parametrize("is_enabled", [True, False])
def test_the_collector_rests_while_it_loads_and_is_left_as_it_was(folder, is_enabled, monkeypatch):
    def fail(*_):
        raise ValueError(f"collecting: {gc.isenabled()}")

    monkeypatch.setattr("pagedkv.engine.model.tokenizer._load", fail)
    (gc.enable if is_enabled else gc.disable)()
    try:
        with pytest.raises(CheckpointError, match="collecting: False"):
            load_model(folder, load_format="dummy")
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()
