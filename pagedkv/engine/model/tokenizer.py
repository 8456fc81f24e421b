"""Load tokenizers. This is the only reason to import transformers, which takes seconds."""

import os
from typing import Any

from pagedkv.engine.model import toy
from pagedkv.engine.model.checkpoint import VOCABULARIES, Checkpoint, describe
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
    if not checkpoint.has_tokenizer():
        raise CheckpointError(f"the tokenizer {tokenizer!r} has none of {', '.join(VOCABULARIES)}")
    return read_tokenizer(checkpoint)


def read_tokenizer(checkpoint: Checkpoint) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
    except Exception as error:  # tokenizers reports a damaged file as a bare Exception
        raise CheckpointError(
            f"the tokenizer in {checkpoint.folder} cannot be loaded: {describe(error)}"
        ) from error
