"""Find edits of a tokenizer's files that did not take effect, or not as they were meant."""

import json
from collections.abc import Mapping
from typing import Any

from pagedkv.engine.model.checkpoint import (
    ADDED_TOKENS,
    BPE_VOCABULARY,
    CHAT_TEMPLATE,
    SPECIAL_TOKENS,
    TOKENIZER,
    TOKENIZER_CONFIG,
    Checkpoint,
)
from pagedkv.engine.model.settings import Settings, warn
from pagedkv.errors import CheckpointError


def check_edits(
    tokenizer: Any, checkpoint: Checkpoint, vocabulary: str, contents: Mapping[str, bytes]
) -> None:
    """`tokenizer` was loaded from the files in `contents`, of which `vocabulary` names one."""
    settings = checkpoint.optional_settings(TOKENIZER_CONFIG)
    _check_agreement(tokenizer, settings, vocabulary)
    _warn_of_moved_tokens(tokenizer, checkpoint.optional_settings(ADDED_TOKENS))
    if vocabulary in (TOKENIZER, BPE_VOCABULARY):
        defined = contents[vocabulary] + contents.get(ADDED_TOKENS, b"")
        defined += json.dumps(settings.get("added_tokens_decoder")).encode()
        _warn_of_made_up_tokens(tokenizer, defined, checkpoint)
    own, inline = contents.get(CHAT_TEMPLATE, b"").decode(), settings.get("chat_template", "")
    if own.strip() and isinstance(inline, str) and inline.strip() not in ("", own.strip()):
        warn(f"{settings.source}: chat_template is ignored, since {CHAT_TEMPLATE} is beside it")


def _warn_of_moved_tokens(tokenizer: Any, added: Settings) -> None:
    """transformers gives an added token the next free id, whichever the file names."""
    for token, token_id in added.values.items():
        actual = tokenizer.backend_tokenizer.token_to_id(token)
        if actual != token_id:
            warn(f"{added.source} gives {token!r} the id {token_id!r}, but it has the id {actual}")
            return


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
