"""Log-probabilities in the two layouts that OpenAI has."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from pagedkv.engine.outputs import CompletionOutput, Logprob, RequestOutput
from pagedkv.engine.text.alignment import Aligner, Part, decoded_parts, encoded_parts, spelling_of
from pagedkv.engine.text.detokenizer import Detokenizer
from pagedkv.engine.text.vocabulary import Vocabulary
from pagedkv.server.encoding import LazyList

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for -inf, which JSON lacks
NO_PART = Part(b"", b"", 0, True)  # a model without a tokenizer has no text

Scores = Mapping[int, Logprob]


class Scored(NamedTuple):
    token_id: int
    scores: Scores  # empty for a prompt's first token
    part: Part


class Echo(NamedTuple):
    """A prompt as a reply repeats it."""

    text: str
    tokens: list[Scored]  # none unless it was scored


def echo_of(vocabulary: Vocabulary | None, output: RequestOutput) -> Echo:
    """It may tokenise the prompt again, so call it in a thread."""
    text, token_ids = output.prompt or "", output.prompt_token_ids
    if vocabulary is not None and not output.prompt:
        text = Detokenizer(vocabulary, (), skip_special_tokens=False).decode_all(token_ids)
    if output.prompt_logprobs is None:
        return Echo(text, [])
    if vocabulary is None:
        parts = [NO_PART] * len(token_ids)
    elif output.prompt:
        parts = encoded_parts(vocabulary, text, token_ids)
    else:
        parts = decoded_parts(vocabulary, token_ids)
    scores = (entry or {} for entry in output.prompt_logprobs)  # fewer, if it was aborted
    return Echo(text, list(map(Scored, token_ids, scores, parts)))


class ScoredChoice:
    """Holds a choice's logprobs back as the engine does its text, so that the two agree."""

    def __init__(self, aligner: Aligner | None, *, offset: int) -> None:
        """`offset` is the length of the text that comes before the completion's."""
        self._aligner = aligner
        self._offset = offset
        self._waiting: collections.deque[tuple[int, Scores]] = collections.deque()

    def add(self, delta: CompletionOutput) -> Iterator[Scored]:
        self._waiting += zip(delta.token_ids, delta.logprobs or [], strict=True)
        parts: Iterable[Part] = [NO_PART] * len(delta.token_ids)
        if self._aligner:
            parts = self._aligner.add(
                delta.text, delta.token_ids, delta.finish_reason, delta.stop_reason
            )
        for part in parts:
            yield Scored(*self._waiting.popleft(), part._replace(offset=self._offset + part.offset))


def chat_logprobs(
    vocabulary: Vocabulary | None, tokens: Iterable[Scored], count: int
) -> dict[str, Any]:
    def describe(token: Scored, token_id: int) -> dict[str, Any]:
        name, data = _spell(vocabulary, token, token_id)
        return {"token": name, "logprob": _finite(token.scores[token_id]), "bytes": list(data)}

    return {
        "content": LazyList(
            describe(token, token.token_id)
            | {
                "bytes": list(token.part.data),
                "top_logprobs": [describe(token, other) for other in _by_rank(token)[:count]],
            }
            for token in tokens
        )
    }


def text_logprobs(vocabulary: Vocabulary | None, tokens: Iterable[Scored]) -> dict[str, Any]:
    """The older layout."""

    def name(token: Scored) -> str:
        return _spell(vocabulary, token, token.token_id)[0]

    def own(token: Scored) -> float | None:
        return _finite(token.scores[token.token_id]) if token.scores else None

    def top(token: Scored) -> dict[str, float] | None:
        """Of tokens that read alike, the chosen one has the name, or else the likeliest."""
        owners, values = {name(token): token.token_id}, {}
        for token_id in _by_rank(token):
            key = _spell(vocabulary, token, token_id)[0]
            if owners.setdefault(key, token_id) != token_id:
                key = _id_name(token_id)
            values[key] = _finite(token.scores[token_id])
        return values or None

    columns = {
        "tokens": name,
        "token_logprobs": own,
        "top_logprobs": top,
        "text_offset": lambda token: token.part.offset,
    }
    copies = itertools.tee(tokens, len(columns))
    return {
        key: LazyList(map(columns[key], each)) for key, each in zip(columns, copies, strict=True)
    }


def prompt_logprobs(entries: Iterable[Scores | None]) -> LazyList:
    """vLLM's layout."""

    def describe(score: Logprob) -> dict[str, Any]:
        return {"logprob": _finite(score), "rank": score.rank, "decoded_token": score.decoded_token}

    return LazyList(
        scores and {token_id: describe(score) for token_id, score in scores.items()}
        for scores in entries
    )


def _spell(vocabulary: Vocabulary | None, token: Scored, token_id: int) -> tuple[str, bytes]:
    """The name and bytes of `token`, or of another that could have stood in its place."""
    if vocabulary is None:
        return _id_name(token_id), b""
    data = token.part.spelling
    if token_id != token.token_id:
        data = spelling_of(vocabulary, token_id, token.part.is_at_start)
    try:
        return data.decode(), data
    except UnicodeDecodeError:  # a part of a character
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data


def _id_name(token_id: int) -> str:
    return f"token_id:{token_id}"


def _by_rank(token: Scored) -> list[int]:
    return sorted(token.scores, key=lambda token_id: token.scores[token_id].rank or 0)


def _finite(score: Logprob) -> float:
    return score.logprob if score.logprob > LOWEST_LOGPROB else LOWEST_LOGPROB  # NaN too
