"""The two kinds of prompt dict, under vLLM's names. Calling either makes a plain dict."""

from typing import TypedDict

__all__ = ["TextPrompt", "TokensPrompt"]


class _Salted(TypedDict, total=False):
    cache_salt: str | bytes


class TextPrompt(_Salted):
    """A prompt as text."""

    prompt: str


class _Shown(_Salted, total=False):
    prompt: str


class TokensPrompt(_Shown):
    """A prompt as token ids. Its `prompt`, if any, is only handed back in the output."""

    prompt_token_ids: list[int]
