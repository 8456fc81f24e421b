"""Load tokenizers. This is the only reason to import transformers, which takes seconds."""

import os
from typing import Any

from pagedkv.engine.model import toy
from pagedkv.engine.model.checkpoint import VOCABULARIES, Checkpoint, describe
from pagedkv.errors import CheckpointError, InvalidArgumentError

# Classes in tokenizer_config.json that need no AutoTokenizer, which takes seconds more to import.
_PLAIN_CLASSES = {
    "": "PreTrainedTokenizerFast",
    "PreTrainedTokenizer": "PreTrainedTokenizerFast",
    "TokenizersBackend": "PreTrainedTokenizerFast",
    "GPT2Tokenizer": "GPT2Tokenizer",
    "Qwen2Tokenizer": "Qwen2Tokenizer",
}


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
    import transformers

    class_name = checkpoint.tokenizer_class().removesuffix("Fast")
    try:
        if class_name in _PLAIN_CLASSES and (checkpoint.folder / "tokenizer.json").exists():
            tokenizer_class = getattr(transformers, _PLAIN_CLASSES[class_name])
            return tokenizer_class.from_pretrained(checkpoint.folder)
        # By name, since AutoTokenizer knows which hub models name the wrong class.
        return transformers.AutoTokenizer.from_pretrained(
            checkpoint.name, revision=checkpoint.commit, trust_remote_code=False
        )
    except Exception as error:  # tokenizers reports a damaged file as a bare Exception
        raise CheckpointError(
            f"the tokenizer in {checkpoint.folder} cannot be loaded: {describe(error)}"
        ) from error
