"""Load tokenizers. This is the only reason to import transformers, which takes seconds."""

import inspect
import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any

from pagedkv.engine.model import toy
from pagedkv.engine.model.checkpoint import (
    ADDED_TOKENS,
    BPE_VOCABULARY,
    CHAT_TEMPLATE,
    CONFIG,
    MERGES,
    SENTENCEPIECE,
    SPECIAL_TOKENS,
    TEKKEN,
    TOKENIZER,
    TOKENIZER_CONFIG,
    TOKENIZER_SETTINGS,
    VOCABULARIES,
    Checkpoint,
    describe,
)
from pagedkv.engine.model.merges import plain_merges
from pagedkv.engine.model.settings import Settings, read_file, read_text, warn
from pagedkv.errors import CheckpointError, InvalidArgumentError


def resolve_tokenizer(tokenizer: Any) -> Any:
    """The tokenizer that a user named, or gave as an object."""
    if not isinstance(tokenizer, str | os.PathLike):
        if not all(hasattr(tokenizer, name) for name in ("encode", "backend_tokenizer")):
            raise InvalidArgumentError(
                "tokenizer must be a hub name, a folder, 'toy' or one of transformers' fast "
                f"tokenizers, not a value of type {type(tokenizer).__name__}"
            )
        return tokenizer
    if tokenizer == toy.NAME:
        return toy.make_tokenizer()
    checkpoint = Checkpoint(os.fspath(tokenizer), revision=None, argument="tokenizer")
    loaded = read_tokenizer(checkpoint)
    if loaded is None:
        raise CheckpointError(f"the tokenizer {tokenizer!r} has none of {', '.join(VOCABULARIES)}")
    return loaded


def read_tokenizer(checkpoint: Checkpoint) -> Any:
    """The checkpoint's tokenizer, or `None` if it has no vocabulary.

    transformers is given a copy of the files in plain UTF-8. On its own it would take a byte-order
    mark for text and a broken link for no file, and would not say which file is damaged.
    """
    vocabulary = checkpoint.vocabulary_files()
    if not vocabulary:
        return None
    names = [*vocabulary, *filter(checkpoint.has, (*TOKENIZER_SETTINGS, CHAT_TEMPLATE, CONFIG))]
    names += checkpoint.named_templates()
    settings = checkpoint.optional_settings(TOKENIZER_CONFIG)
    if not isinstance(settings.get("model_max_length", 0), int | float):
        raise settings.wrong("model_max_length", "a number")
    contents = {name: _plain_content(checkpoint.folder / name) for name in names}
    with tempfile.TemporaryDirectory() as copy:
        for name, content in contents.items():
            target = Path(copy, name)
            target.parent.mkdir(exist_ok=True)
            target.write_bytes(content)
        try:
            tokenizer = _load(Path(copy), settings)
        except Exception as error:  # tokenizers reports a damaged file as a bare Exception
            if TOKENIZER in contents:
                _check_alone(checkpoint.folder / TOKENIZER, contents[TOKENIZER])
            raise CheckpointError(
                f"the tokenizer in {checkpoint.folder} cannot be loaded from {', '.join(names)}: "
                f"{describe(error)}"
            ) from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise CheckpointError(
            f"{checkpoint.folder} needs a {TOKENIZER} for its {type(tokenizer).__name__}"
        )
    tokenizer.name_or_path = checkpoint.name
    # Training leaves these in tokenizer.json, but a prompt is neither cut nor padded.
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    _check_agreement(tokenizer, settings, vocabulary[0])
    if vocabulary[0] in (TOKENIZER, BPE_VOCABULARY):
        defined = contents[vocabulary[0]] + contents.get(ADDED_TOKENS, b"")
        defined += json.dumps(settings.get("added_tokens_decoder")).encode()
        _warn_of_made_up_tokens(tokenizer, defined, checkpoint)
    return tokenizer


def _plain_content(path: Path) -> bytes:
    if path.suffix == ".json":
        return json.dumps(Settings.read(path).values).encode()
    if path.name == SENTENCEPIECE:
        return read_file(path)
    if path.name == MERGES:
        return plain_merges(path, Settings.read(path.with_name(BPE_VOCABULARY)).values).encode()
    template = read_text(path)
    if not template.strip():
        warn(f"the chat template {path} is empty, and hides any in {TOKENIZER_CONFIG}")
    return template.encode()


def _check_alone(path: Path, content: bytes) -> None:
    """Blame tokenizer.json if it does not load by itself."""
    from tokenizers import Tokenizer

    try:
        Tokenizer.from_str(content.decode())
    except Exception as error:
        reason = re.sub(r" at line \d+ column \d+$", "", str(error))  # a place in the copy
        raise CheckpointError(f"the tokenizer {path} is damaged: {reason}") from error


def _load(folder: Path, settings: Settings) -> Any:
    import transformers

    if (folder / TOKENIZER).exists():
        # Not the class that the checkpoint names, which would keep only the vocabulary and bring
        # its own normaliser, pre-tokenizer and decoder.
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        _name_default_tokens(tokenizer, settings)
        return tokenizer
    if (folder / TEKKEN).exists():
        return _load_tekken(folder, settings)
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def _load_tekken(folder: Path, settings: Settings) -> Any:
    """AutoTokenizer would give mistral-common's own class, which is not a fast tokenizer."""
    from transformers.integrations.mistral import convert_tekken_tokenizer

    tokenizer: Any = convert_tekken_tokenizer(str(folder / TEKKEN))
    tokenizer.add_bos_token = settings.flag("add_bos_token", True)
    if not (folder / CHAT_TEMPLATE).exists():
        tokenizer.chat_template = settings.get("chat_template", tokenizer.chat_template)
    return tokenizer


def _name_default_tokens(tokenizer: Any, settings: Settings) -> None:
    """A checkpoint may leave it to its class to say which tokens are BOS, EOS and so on."""
    import transformers

    class_name = str(settings.get("tokenizer_class", "")).removesuffix("Fast")
    named_class = getattr(transformers, class_name, None)
    if not class_name.endswith("Tokenizer") or named_class is None:
        return
    for name, parameter in inspect.signature(named_class.__init__).parameters.items():
        token = parameter.default
        if (
            name in tokenizer.SPECIAL_TOKENS_ATTRIBUTES
            and name not in settings.values
            and getattr(tokenizer, name) is None
            and isinstance(token, str)
            and tokenizer.backend_tokenizer.token_to_id(token) is not None
        ):
            tokenizer.add_special_tokens({name: token})


def _warn_of_made_up_tokens(tokenizer: Any, defined: bytes, checkpoint: Checkpoint) -> None:
    """transformers gives a misspelt special token a new id, which the model has never seen."""
    for key in ("bos_token", "eos_token"):
        token = getattr(tokenizer, key)
        if token and json.dumps(token).encode() not in defined:
            for name in (TOKENIZER_CONFIG, SPECIAL_TOKENS):
                settings = checkpoint.optional_settings(name)
                if json.dumps(token) in json.dumps(settings.get(key)):
                    warn(f"{settings.source}: the {key} {token!r} is not in the vocabulary")


def _check_agreement(tokenizer: Any, settings: Settings, vocabulary: str) -> None:
    """Find edits of tokenizer_config.json that the vocabulary's own file overrules."""
    backend = tokenizer.backend_tokenizer
    added = settings.section("added_tokens_decoder")
    for token_id in added.values:
        token = added.section(token_id).get("content", "")
        if backend.token_to_id(token) != int(token_id):
            raise CheckpointError(
                f"{added.source} gives {token!r} the id {token_id}, but {vocabulary} does not"
            )
    around_a_word = backend.encode("a")
    is_added = around_a_word.special_tokens_mask or [0]
    for key, happens in (("add_bos_token", is_added[0]), ("add_eos_token", is_added[-1])):
        token = getattr(tokenizer, key.removeprefix("add_"))
        if token is not None and settings.flag(key, bool(happens)) != happens:
            warn(
                f"{settings.source}: {key} is ignored, since {vocabulary} decides and "
                f"{'adds' if happens else 'does not add'} {token!r}"
            )
