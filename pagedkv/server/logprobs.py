"""Log-probabilities in the two layouts that OpenAI has."""

import codecs
from collections.abc import Mapping, Sequence
from typing import Any

from pagedkv.engine.outputs import Logprob
from pagedkv.engine.text.detokenizer import Detokenizer
from pagedkv.engine.text.vocabulary import Vocabulary

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for -inf, which JSON lacks

Scores = Mapping[int, Logprob]


class Spelling:
    """Tokens as bytes, since a token may be part of a character."""

    def __init__(self, tokenizer: Any) -> None:
        self._vocabulary = None if tokenizer is None else Vocabulary(tokenizer)

    def text(self, token_ids: list[int]) -> str:
        if self._vocabulary is None:
            return ""
        return Detokenizer(self._vocabulary, (), skip_special_tokens=False).decode_all(token_ids)

    def token_bytes(self, token_id: int) -> bytes:
        if self._vocabulary is None:
            return f"token_id:{token_id}".encode()
        return self._vocabulary.token_bytes(token_id)

    def token_name(self, token_id: int) -> str:
        """The text, or for a part of a character its bytes, so that two names stay apart."""
        data = self.token_bytes(token_id)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def chat_logprobs(
    spelling: Spelling, token_ids: Sequence[int], scores: Sequence[Scores], count: int
) -> dict[str, Any]:
    def describe(token_id: int, entry: Scores) -> dict[str, Any]:
        return {
            "token": spelling.token_name(token_id),
            "logprob": _finite(entry[token_id]),
            "bytes": list(spelling.token_bytes(token_id)),
        }

    return {
        "content": [
            describe(token_id, entry)
            | {"top_logprobs": [describe(other, entry) for other in _by_rank(entry)[:count]]}
            for token_id, entry in zip(token_ids, scores, strict=True)
        ]
    }


class TextLogprobs:
    """The older layout, for one choice. It counts characters from one chunk to the next."""

    def __init__(self, spelling: Spelling) -> None:
        self._spelling = spelling
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._offset = 0

    def next_chunk(
        self, token_ids: Sequence[int], scores: Sequence[Scores | None]
    ) -> dict[str, Any]:
        name = self._spelling.token_name
        return {
            "tokens": [name(token_id) for token_id in token_ids],
            "token_logprobs": [
                entry and _finite(entry[token_id])
                for token_id, entry in zip(token_ids, scores, strict=True)
            ],
            "top_logprobs": [
                entry and {name(other): _finite(entry[other]) for other in _by_rank(entry)}
                for entry in scores
            ],
            "text_offset": [self._advance(token_id) for token_id in token_ids],
        }

    def _advance(self, token_id: int) -> int:
        start = self._offset
        self._offset += len(self._decoder.decode(self._spelling.token_bytes(token_id)))
        return start


def _by_rank(entry: Scores) -> list[int]:
    return sorted(entry, key=lambda token_id: entry[token_id].rank or 0)


def _finite(score: Logprob) -> float:
    return score.logprob if score.logprob > LOWEST_LOGPROB else LOWEST_LOGPROB  # NaN too
