"""Load tokenizers. This is the only reason to import transformers, which takes seconds."""

import contextlib
import gc
import inspect
import json
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pagedkv.engine import progress
from pagedkv.engine.checks import is_template
from pagedkv.engine.model import toy
from pagedkv.engine.model.checkpoint import (
    BPE_VOCABULARY,
    CHAT_TEMPLATE,
    CONFIG,
    MERGES,
    SENTENCEPIECE,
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
from pagedkv.engine.model.tokenizer_edits import check_edits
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
    with progress.stage("Loading the tokenizer"), _without_collections():
        return _read(checkpoint, vocabulary)


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """A vocabulary is very many new objects, among which the collector would spend a second."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _read(checkpoint: Checkpoint, vocabulary: Sequence[str]) -> Any:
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
    check_edits(tokenizer, checkpoint, vocabulary[0], contents)
    return tokenizer


def _plain_content(path: Path) -> bytes:
    if path.suffix == ".json":
        settings = Settings.read(path)
        if path.name == BPE_VOCABULARY:
            _check_ids(settings)
        return json.dumps(settings.values).encode()
    if path.name == SENTENCEPIECE:
        return read_file(path)
    if path.name == MERGES:
        return plain_merges(path, Settings.read(path.with_name(BPE_VOCABULARY)).values).encode()
    template = read_text(path)
    if not template.strip() or (path.name == CHAT_TEMPLATE and not is_template(template)):
        fault = "holds no Jinja" if template.strip() else "is empty"
        warn(f"the chat template {path} {fault}, and hides any in {TOKENIZER_CONFIG}")
    return template.encode()


def _check_ids(vocabulary: Settings) -> None:
    """tokenizers skips an id that is not a number, and decodes a shared one as either token."""
    owners: dict[int, str] = {}
    shared = []
    for token in vocabulary.values:
        token_id = vocabulary.count(token, least=0)
        if (first := owners.setdefault(token_id, token)) != token:
            shared.append(f"{first!r} and {token!r} the same id, {token_id}")
    if shared:
        warn(f"{vocabulary.source} gives {shared[0]} (tokens whose id is taken: {len(shared):,})")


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
