"""Decode tokens as they come, giving out only whole characters."""

import codecs
from collections.abc import Iterable

from pagedkv.engine.text.vocabulary import Vocabulary

Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """The text of one completion: its tokens' bytes, read as UTF-8.

    It continues the prompt's text, so a leading space is kept. With no prompt it starts a text.
    """

    __slots__ = ("_decoder", "_skipped", "_token_bytes", "_vocabulary", "is_at_start")

    def __init__(
        self, vocabulary: Vocabulary, prompt_token_ids: Iterable[int], *, skip_special_tokens: bool
    ) -> None:
        self._vocabulary = vocabulary
        self._token_bytes = vocabulary.token_bytes
        self._skipped = vocabulary.special_ids if skip_special_tokens else frozenset()
        self._decoder = Utf8Decoder("replace")
        self.is_at_start = all(token_id in self._skipped for token_id in prompt_token_ids)

    def add(self, token_id: int) -> str:
        """The text that this token completes, which may be none."""
        return self._decoder.decode(self.next_bytes(token_id))

    def flush(self) -> str:
        """The text that is held back. An unfinished character becomes U+FFFD."""
        return self._decoder.decode(b"", final=True)

    def decode_all(self, token_ids: Iterable[int]) -> str:
        """In place of `add` for each token and then `flush`: the same text, but faster."""
        kept = [token_id for token_id in token_ids if token_id not in self._skipped]
        pieces = list(map(self._token_bytes, kept))
        if self.is_at_start and any(pieces):
            first = next(index for index, piece in enumerate(pieces) if piece)
            pieces[first] = self._vocabulary.opening_bytes(kept[first])
        return b"".join(pieces).decode(errors="replace")

    def next_bytes(self, token_id: int) -> bytes:
        """In place of `add`: what this token adds to the text, before that is decoded."""
        if token_id in self._skipped:
            return b""
        if not self.is_at_start:
            return self._token_bytes(token_id)
        self.is_at_start = not self._token_bytes(token_id)
        return self._vocabulary.opening_bytes(token_id)
