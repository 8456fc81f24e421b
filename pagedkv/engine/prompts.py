"""The forms that a prompt may take, and their checks."""

import array
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from pagedkv.engine import keywords
from pagedkv.engine.checks import is_integer, kind_of
from pagedkv.errors import ContextLengthError, InvalidArgumentError

PromptType = str | Sequence[int] | Mapping[str, Any]

_KEYS = ("prompt", "prompt_token_ids", "cache_salt", "starts_message")
CHARACTERS_PER_TOKEN = 16  # far more than in ordinary text, which is thus tokenised only once
CUT_WORD_TOKENS = 1024  # half a word can have more tokens than all of it, but never so many


class Prompt(NamedTuple):
    """A prompt that is known to be good."""

    text: str | None
    token_ids: list[int]
    salt: str | bytes | None
    starts_message: bool  # a completion is a text of its own, and does not continue the prompt's


class PromptReader:
    """Tokenises and checks prompts. It has no state, so any thread may call it."""

    def __init__(self, tokenizer: Any, *, vocab_size: int, max_model_len: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._max_model_len = max_model_len
        self._endings = {} if tokenizer is None else _special_tokens(tokenizer)

    def read(self, prompt: PromptType) -> Prompt:
        text, token_ids, salt, starts_message = _unpack(prompt)
        if token_ids is None:
            token_ids = self.encode(text)
            if token_ids:
                self._warn_of_an_ending(text, token_ids[-1])
        return Prompt(text, self._check_token_ids(token_ids), salt, starts_message)

    def encode(self, text: Any, *, add_special_tokens: bool = True) -> list[int]:
        self.check_text(text)
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def check_text(self, text: str) -> None:
        """Refuse what cannot be tokenised, or is not worth it."""
        if self._tokenizer is None:
            raise InvalidArgumentError(
                "prompt is text, but the engine has no tokenizer: pass tokenizer=, or token ids"
            )
        if not text:  # some tokenizers would turn it into a lone BOS
            raise InvalidArgumentError("prompt is empty")
        check_encodable(text)
        self._refuse_if_far_too_long(text)

    def _warn_of_an_ending(self, text: Any, last_token_id: int) -> None:
        """A tokenizer that was saved for training ends every text, so the model starts anew."""
        token = self._endings.get(last_token_id)
        if token is not None and not text.rstrip().endswith(token):
            warnings.warn(
                f"the tokenizer appends {token!r} (EOS) to each text prompt, so the model sees a "
                "finished text: save the tokenizer with add_eos_token=False, or pass token ids",
                stacklevel=1,
            )

    def _refuse_if_far_too_long(self, text: str) -> None:
        """Judge by a beginning, since tokenising takes about a second and 200 MB for each MB."""
        end = CHARACTERS_PER_TOKEN * self._max_model_len
        while end < len(text):
            count = len(self._tokenizer.encode(text[:end], add_special_tokens=False, verbose=False))
            if count > self._max_model_len + CUT_WORD_TOKENS:
                raise ContextLengthError(
                    f"prompt has {count:,} tokens in its first {end:,} characters alone: "
                    f"max_model_len is {self._max_model_len:,}"
                )
            end *= 2

    def _check_token_ids(self, token_ids: Any) -> list[int]:
        if isinstance(token_ids, np.ndarray | torch.Tensor):
            token_ids = token_ids.tolist()
        if not isinstance(token_ids, Sequence | array.array) or isinstance(token_ids, str | bytes):
            raise InvalidArgumentError(
                f"prompt must be text, a list of token ids or a dict, not {kind_of(token_ids)}"
            )
        if not token_ids:
            raise InvalidArgumentError("prompt is empty")
        if len(token_ids) > self._max_model_len:
            raise ContextLengthError(
                f"prompt has {len(token_ids):,} tokens, but max_model_len is "
                f"{self._max_model_len:,}"
            )
        plain = set(map(type, token_ids)) == {int}
        if plain and min(token_ids) >= 0 and max(token_ids) < self._vocab_size:
            return list(token_ids)
        for position, token in enumerate(token_ids):
            if not is_integer(token) or not 0 <= token < self._vocab_size:
                shown = token if is_integer(token) else kind_of(token)
                raise InvalidArgumentError(
                    f"prompt token ids must be integers from 0 to {self._vocab_size - 1:,}, "
                    f"but position {position} holds {shown}"
                )
        return [int(token) for token in token_ids]


def as_batch(prompts: Any) -> list[PromptType]:
    """One prompt or many, as a list of prompts."""
    if isinstance(prompts, np.ndarray | torch.Tensor):
        prompts = prompts.tolist()
    if isinstance(prompts, str | Mapping):
        return [prompts]
    if isinstance(prompts, bytes) or not hasattr(prompts, "__iter__"):
        raise InvalidArgumentError(
            f"prompts must be a prompt or a list of prompts, not {kind_of(prompts)}"
        )
    prompts = list(prompts)
    return [prompts] if prompts and is_integer(prompts[0]) else prompts


def check_encodable(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgumentError(
            f"prompt has a lone surrogate at character {error.start}"
        ) from None


def _special_tokens(tokenizer: Any) -> dict[int, str]:
    """Those that no text gives unless it spells them."""
    token_ids = [each for each in tokenizer.all_special_ids if each != tokenizer.unk_token_id]
    if tokenizer.eos_token_id is not None:  # GPT-2 has one token for both
        token_ids.append(tokenizer.eos_token_id)
    return dict(zip(token_ids, tokenizer.convert_ids_to_tokens(token_ids), strict=True))


def _unpack(prompt: Any) -> tuple[str | None, Any, str | bytes | None, bool]:
    if isinstance(prompt, str):
        return prompt, None, None, False
    if prompt is None:
        raise InvalidArgumentError("prompt must be text, a list of token ids or a dict, not None")
    if not isinstance(prompt, Mapping):
        return None, prompt, None, False
    prompt = keywords.take_known("prompt key", prompt, _KEYS, keywords.PROMPT)
    text, token_ids, salt, starts_message = (prompt.get(key) for key in _KEYS)
    if text is None and token_ids is None:
        raise InvalidArgumentError("a prompt dict needs 'prompt' or 'prompt_token_ids'")
    if not isinstance(text, str | None):
        raise InvalidArgumentError(f"'prompt' must be text, not {kind_of(text)}")
    if not isinstance(salt, str | bytes | None):
        raise InvalidArgumentError(f"cache_salt must be text or bytes, not {kind_of(salt)}")
    if not isinstance(starts_message, bool | None):
        raise InvalidArgumentError(f"starts_message must be a bool, not {kind_of(starts_message)}")
    return text, token_ids, salt, bool(starts_message)
