"""The forms that a prompt may take, and their checks."""

import array
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from pagedkv.engine.options import is_integer
from pagedkv.errors import ContextLengthError, InvalidArgumentError

PromptType = str | Sequence[int] | Mapping[str, Any]

_KEYS = ("prompt", "prompt_token_ids", "cache_salt")
_TEMPLATE_OPTIONS: dict[str, tuple[Any, str]] = {
    "chat_template": (str, "text"),
    "add_generation_prompt": (bool, "True or False"),
    "continue_final_message": (bool, "True or False"),
    "tools": (list | tuple, "a list"),
}
CHARACTERS_PER_TOKEN = 16  # far more than in ordinary text, which is thus tokenised only once
CUT_WORD_TOKENS = 1024  # half a word can have more tokens than all of it, but never so many


class Prompt(NamedTuple):
    """A prompt that is known to be good."""

    text: str | None
    token_ids: list[int]
    salt: str | bytes | None


class PromptReader:
    """Tokenises and checks prompts. It has no state, so any thread may call it."""

    def __init__(self, tokenizer: Any, *, vocab_size: int, max_model_len: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._max_model_len = max_model_len

    def read(self, prompt: PromptType) -> Prompt:
        text, token_ids, salt = _unpack(prompt)
        if token_ids is None:
            token_ids = self._encode(text)
        return Prompt(text, self._check_token_ids(token_ids), salt)

    def from_chat(self, messages: Any, chat_template_kwargs: Any) -> dict[str, Any]:
        """Render a conversation with the tokenizer's chat template."""
        messages = _checked_messages(messages)
        options = template_options(chat_template_kwargs)
        if self._tokenizer is None or not (
            self._tokenizer.chat_template or options.get("chat_template")
        ):
            raise InvalidArgumentError("messages need a chat template, and this model has none")
        options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
        try:
            text = self._tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:  # a template is a program, and may raise anything
            raise InvalidArgumentError(
                f"the chat template refused the messages: {error}"
            ) from error
        # A template writes BOS itself where the model wants one.
        return {"prompt": text, "prompt_token_ids": self._encode(text, add_special_tokens=False)}

    def _encode(self, text: Any, *, add_special_tokens: bool = True) -> list[int]:
        if self._tokenizer is None:
            raise InvalidArgumentError(
                "prompt is text, but the engine has no tokenizer: pass tokenizer=, or token ids"
            )
        if not text:  # some tokenizers would turn it into a lone BOS
            raise InvalidArgumentError("prompt is empty")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidArgumentError(
                f"prompt has a lone surrogate at character {error.start}"
            ) from None
        self._refuse_if_far_too_long(text)
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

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
                f"prompt must be text, a list of token ids or a dict, not {_kind(token_ids)}"
            )
        if not token_ids:
            raise InvalidArgumentError("prompt is empty")
        if len(token_ids) >= self._max_model_len:
            raise ContextLengthError(
                f"prompt has {len(token_ids):,} tokens, which leaves no room for output: "
                f"max_model_len is {self._max_model_len:,}"
            )
        plain = set(map(type, token_ids)) == {int}
        if plain and min(token_ids) >= 0 and max(token_ids) < self._vocab_size:
            return list(token_ids)
        for position, token in enumerate(token_ids):
            if not is_integer(token) or not 0 <= token < self._vocab_size:
                shown = token if is_integer(token) else _kind(token)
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
            f"prompts must be a prompt or a list of prompts, not {_kind(prompts)}"
        )
    prompts = list(prompts)
    return [prompts] if prompts and is_integer(prompts[0]) else prompts


def template_options(chat_template_kwargs: Any, **named: Any) -> dict[str, Any]:
    """The keywords for `apply_chat_template`. Those of `named` that are given come first."""
    if not isinstance(chat_template_kwargs, Mapping | None):
        raise InvalidArgumentError(
            f"chat_template_kwargs must be a dict, not {_kind(chat_template_kwargs)}"
        )
    given = {name: value for name, value in named.items() if value is not None}
    for name, value in given.items():
        kind, expected = _TEMPLATE_OPTIONS[name]
        if not isinstance(value, kind):
            raise InvalidArgumentError(f"{name} must be {expected}, not {_kind(value)}")
    return {**(chat_template_kwargs or {}), **given}


def join_text_parts(content: Any) -> Any:
    """A message's content as text, if it comes as OpenAI's list of parts."""
    if not isinstance(content, list | tuple):
        return content
    for part in content:
        if isinstance(part, Mapping) and part.get("type", "text") != "text":
            shown = reprlib.repr(part["type"])
            raise InvalidArgumentError(f"a part of type {shown} is not supported")
        if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
            raise InvalidArgumentError('each part must be {"type": "text", "text": "..."}')
    return "\n".join(part["text"] for part in content)


def _unpack(prompt: Any) -> tuple[str | None, Any, str | bytes | None]:
    if isinstance(prompt, str):
        return prompt, None, None
    if prompt is None:
        raise InvalidArgumentError("prompt must be text, a list of token ids or a dict, not None")
    if not isinstance(prompt, Mapping):
        return None, prompt, None
    for key in prompt.keys() - _KEYS:
        raise InvalidArgumentError(f"the prompt key {key!r} is not supported; use {_KEYS}")
    text, token_ids, salt = (prompt.get(key) for key in _KEYS)
    if text is None and token_ids is None:
        raise InvalidArgumentError("a prompt dict needs 'prompt' or 'prompt_token_ids'")
    if not isinstance(text, str | None):
        raise InvalidArgumentError(f"'prompt' must be text, not {_kind(text)}")
    if not isinstance(salt, str | bytes | None):
        raise InvalidArgumentError(f"cache_salt must be text or bytes, not {_kind(salt)}")
    return text, token_ids, salt


def _checked_messages(messages: Any) -> list[Mapping[str, Any]]:
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidArgumentError("messages must be a list of one or more dicts")
    return [_checked_message(each, f"messages[{index}]") for index, each in enumerate(messages)]


def _checked_message(message: Any, name: str) -> Mapping[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidArgumentError(f"{name} must be a dict with a 'role' as text")
    try:
        content = join_text_parts(message.get("content"))
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"the 'content' of {name}: {error}") from None
    if content is None and message.get("tool_calls"):
        return message
    if not isinstance(content, str):
        raise InvalidArgumentError(f"the 'content' of {name} must be text, not {_kind(content)}")
    return {**message, "content": content}


def _kind(value: object) -> str:
    return f"a value of type {type(value).__name__}"
