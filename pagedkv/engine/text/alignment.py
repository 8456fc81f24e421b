"""Which part of a text each of its tokens is."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from pagedkv.engine.sampling.params import SamplingParams
from pagedkv.engine.text.detokenizer import Detokenizer, Utf8Decoder
from pagedkv.engine.text.stop import SpecialStops
from pagedkv.engine.text.vocabulary import Vocabulary


class Part(NamedTuple):
    """What a token adds to a text. The parts' `data` joins to the text."""

    spelling: bytes  # the token as it reads here, even if the text leaves it out or cuts it
    data: bytes
    offset: int  # of the character in which it begins
    is_at_start: bool  # so that a word mark is silent here


class Cursor:
    """A position in a text that arrives as bytes, counted in characters."""

    def __init__(self) -> None:
        self._decoder = Utf8Decoder("replace")
        self.position = 0  # after the last whole character

    def reach(self, data: bytes) -> int:
        """The position after the character in which `data` would end."""
        unfinished, _ = self._decoder.getstate()
        return self.position + len((unfinished + data).decode(errors="replace"))

    def advance(self, data: bytes) -> int:
        """Move past `data`, and return the position of the character in which it begins."""
        offset = self.reach(data[:1]) - 1 if data else self.position
        self.position += len(self._decoder.decode(data))
        return offset

    def end_character(self) -> None:
        self.position += len(self._decoder.decode(b"", final=True))


class Aligner:
    """Follows one completion. A token's part is known once the text has come as far as its end."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt_token_ids: Sequence[int],
        params: SamplingParams,
        specials: SpecialStops,
    ) -> None:
        """`prompt_token_ids` are those that the completion's text continues."""
        skips = params.skip_special_tokens
        self._vocabulary = vocabulary
        self._detokenizer = Detokenizer(vocabulary, prompt_token_ids, skip_special_tokens=skips)
        self._special_texts = specials.texts
        self._keeps_stop = params.include_stop_str_in_output
        self._cursor = Cursor()
        self._length = 0
        self._waiting: collections.deque[int] = collections.deque()
        self._next: tuple[bytes, bool] | None = None  # for the first of `_waiting`

    def add(
        self,
        text: str,
        token_ids: Iterable[int],
        finish_reason: str | None,
        stop_reason: int | str | None,
    ) -> Iterator[Part]:
        """Take a delta, and give the parts that it settles. The last delta settles all."""
        self._length += len(text)
        self._waiting += token_ids
        cursor, is_last = self._cursor, finish_reason is not None
        kept_stop = stop_reason if self._keeps_stop and isinstance(stop_reason, str) else ""
        has_ending_token = finish_reason == "stop" and not isinstance(stop_reason, str)
        hides_last = has_ending_token and not self._keeps_stop
        while self._waiting:
            token_id = self._waiting[0]
            if self._next is None:
                is_at_start = self._detokenizer.is_at_start
                self._next = self._detokenizer.next_bytes(token_id), is_at_start
            data, is_at_start = self._next

            if special := self._special_texts.get(token_id):
                cursor.end_character()
                if not is_last and cursor.position >= self._length:
                    return
                # It is shown only as a part of the stop string that ends the text.
                within = cursor.position - (self._length - len(kept_stop))
                if within >= 0 and kept_stop.startswith(special, within):
                    data = special.encode()
            elif hides_last and len(self._waiting) == 1:
                data = b""

            if not is_last and cursor.reach(data) > self._length:
                return
            whole = data
            while data and cursor.reach(data) > self._length:  # a stop string has cut it
                data = data[:-1]
            self._waiting.popleft()
            self._next = None
            spelling = whole or spelling_of(self._vocabulary, token_id, is_at_start)
            yield Part(spelling, data, min(cursor.advance(whole), self._length), is_at_start)


def spelling_of(vocabulary: Vocabulary, token_id: int, is_at_start: bool) -> bytes:
    return vocabulary.opening_bytes(token_id) if is_at_start else vocabulary.token_bytes(token_id)


def decoded_parts(vocabulary: Vocabulary, token_ids: Sequence[int]) -> list[Part]:
    """For a prompt that was given as token ids."""
    detokenizer = Detokenizer(vocabulary, (), skip_special_tokens=False)
    return _placed(vocabulary, token_ids, map(detokenizer.next_bytes, token_ids))


def encoded_parts(vocabulary: Vocabulary, text: str, token_ids: Sequence[int]) -> list[Part]:
    """For a prompt that was given as text.

    A tokenizer may add tokens and word marks, and normalise letters. So a token is its own
    bytes where the text has those, and elsewhere all up to the next token.
    """
    data = text.encode()
    byte_at = [0, *itertools.accumulate(len(character.encode()) for character in text)]
    spans = vocabulary.tokenizer.encode_batch([text])[0].offsets  # `encode` would hold the GIL
    own = [vocabulary.token_bytes(token_id) for token_id in token_ids]

    next_starts, next_start = [], len(data)
    for (first, last), token in zip(reversed(spans), reversed(own), strict=True):
        next_starts.append(next_start)
        if first < last:
            next_start = byte_at[first]
            # Some tokenizers leave a token's leading space out of its span.
            if token.startswith(b" ") and text[first - 1 : first] == " " != text[first]:
                next_start -= 1

    ends = [0]
    for (_, last), token, next_start in zip(spans, own, reversed(next_starts), strict=True):
        start, end = ends[-1], ends[-1] + len(token)
        if not last:  # added by the tokenizer, as BOS is
            end = start
        elif not data.startswith(token, start):
            end = max(start, next_start)
        ends.append(end)
    ends[-1] = len(data)
    return _placed(
        vocabulary, token_ids, (data[start:end] for start, end in itertools.pairwise(ends))
    )


def _placed(
    vocabulary: Vocabulary, token_ids: Sequence[int], pieces: Iterable[bytes]
) -> list[Part]:
    cursor, parts, is_at_start = Cursor(), [], True
    for token_id, data in zip(token_ids, pieces, strict=True):
        is_unwritten = not data and token_id in vocabulary.special_ids
        spelling = vocabulary.token_bytes(token_id) if is_unwritten else data
        parts.append(Part(spelling, data, cursor.advance(data), is_at_start))
        is_at_start = is_at_start and not data
    return parts
