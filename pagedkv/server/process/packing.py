"""Outputs in the form that crosses the link: tuples pickle far faster than dataclasses."""

import dataclasses
import functools
import operator
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from pagedkv.engine.outputs import CompletionOutput, Logprob, RequestOutput

Packed = tuple[Any, ...]
Prompts = dict[str, tuple[str | None, list[int]]]


def pack(output: RequestOutput, *, is_first: bool) -> Packed:
    """Only a request's first output takes the prompt along."""
    request_id, text, token_ids, prompt_logprobs, completions, *rest = _output_values(output)
    prompt = (text, token_ids) if is_first else None
    parts = [_pack_completion(each) for each in completions]
    return request_id, prompt, _pack_entries(prompt_logprobs), parts, rest


def unpack(packed: Packed, prompts: Prompts) -> RequestOutput:
    """`prompts` is where it keeps those of first outputs, for the later ones."""
    request_id, prompt, prompt_logprobs, parts, rest = packed
    text, token_ids = prompts.setdefault(request_id, prompt)
    outputs = [_unpack_completion(*each) for each in parts]
    prompt_logprobs = _unpack_entries(prompt_logprobs)
    return RequestOutput(request_id, text, token_ids, prompt_logprobs, outputs, *rest)


class _Entry(Mapping[int, Logprob]):
    """A token's logprobs, unpacked when they are read. A large reply is read in slices."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def __getitem__(self, token_id: int) -> Logprob:
        return self._logprobs[token_id]

    def __iter__(self) -> Iterator[int]:
        return iter(self._logprobs)

    def __len__(self) -> int:
        return len(self._logprobs)

    @functools.cached_property
    def _logprobs(self) -> dict[int, Logprob]:
        return {token_id: Logprob(*values) for token_id, values in pickle.loads(self._data)}


def _pack_completion(completion: CompletionOutput) -> Packed:
    index, text, token_ids, cumulative_logprob, logprobs, *tail = _completion_values(completion)
    return (index, text, token_ids, cumulative_logprob), _pack_entries(logprobs), tail


def _unpack_completion(head: Packed, logprobs: Any, tail: Packed) -> CompletionOutput:
    index, text, token_ids, cumulative_logprob = head
    entries = _unpack_entries(logprobs)
    return CompletionOutput(index, text, token_ids, cumulative_logprob, entries, *tail)


def _pack_entries(entries: Sequence[dict[int, Logprob] | None] | None) -> Any:
    return entries and [
        each and pickle.dumps([*zip(each, map(_logprob_values, each.values()), strict=True)])
        for each in entries
    ]


def _unpack_entries(entries: Sequence[bytes | None] | None) -> Any:
    return entries and [each and _Entry(each) for each in entries]


def _values_of(kind: Any) -> Callable[[Any], Packed]:
    return operator.attrgetter(*(field.name for field in dataclasses.fields(kind)))


_logprob_values = _values_of(Logprob)
_completion_values = _values_of(CompletionOutput)
_output_values = _values_of(RequestOutput)
