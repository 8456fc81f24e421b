"""Decode tokens as they come, giving out only whole characters."""

from collections.abc import Sequence
from typing import Any

from tokenizers import Tokenizer
from tokenizers.decoders import ByteLevel, DecodeStream

from pagedkv.errors import InvalidArgumentError

REPLACEMENT = "\ufffd"  # what broken or unfinished UTF-8 decodes to
MAX_CONTEXT = 16  # tokens looked at before the first new one
MAX_PENDING = 16  # tokens held back before they are taken for broken UTF-8
MAX_UNFINISHED = 3  # bytes, and so tokens, of a character that is not whole yet


class Vocabulary:
    """What all requests need of a tokenizer, looked up once."""

    def __init__(self, tokenizer: Any) -> None:
        """`tokenizer` is a `tokenizers.Tokenizer`, or one of transformers' that wraps one."""
        backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
        if not isinstance(backend, Tokenizer):
            raise InvalidArgumentError(
                "tokenizer must be backed by the tokenizers library (a tokenizer.json), "
                f"got {type(tokenizer).__name__}"
            )
        self.tokenizer = backend
        added = backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id in added if added[token_id].special)
        self.is_byte_level = isinstance(backend.decoder, ByteLevel)
        self._texts: dict[int, str] = {}

    def decode(self, token_ids: list[int]) -> str:
        return self.tokenizer.decode(token_ids, skip_special_tokens=False)

    def token_text(self, token_id: int) -> str:
        """One token as it reads in mid-text, where some decoders give it a leading space."""
        text = self._texts.get(token_id)
        if text is None:
            alone, twice = self.decode([token_id]), self.decode([token_id] * 2)
            text = self._texts[token_id] = " " + alone if twice == f"{alone} {alone}" else alone
        return text


class Detokenizer:
    """The text of one completion. It continues the prompt's, so a leading space is kept."""

    __slots__ = ("_num_decoded", "_skipped", "_stream", "_token_ids", "_tokenizer", "_vocabulary")

    def __init__(
        self, vocabulary: Vocabulary, prompt_token_ids: Sequence[int], *, skip_special_tokens: bool
    ) -> None:
        self._vocabulary = vocabulary
        self._tokenizer = vocabulary.tokenizer
        self._skipped = vocabulary.special_ids if skip_special_tokens else frozenset()
        tail = prompt_token_ids[-MAX_CONTEXT:]
        self._token_ids = [token_id for token_id in tail if token_id not in self._skipped]
        self._num_decoded = len(self._token_ids)
        self._stream = DecodeStream(self._context())

    def add(self, token_id: int) -> str:
        """The text that this token completes, which may be none."""
        # A model's vocabulary is often padded beyond its tokenizer's.
        if token_id in self._skipped or self._tokenizer.id_to_token(token_id) is None:
            return ""
        self._token_ids.append(token_id)
        try:
            piece = self._stream.step(self._tokenizer, token_id)
        except Exception as error:  # the library has no narrower type
            if "Invalid prefix" not in str(error):
                raise
            # One bad byte makes a byte-fallback decoder disown the good bytes before it too.
            return self.flush()
        if piece is not None:
            self._num_decoded = len(self._token_ids)
            return piece
        if len(self._token_ids) - self._num_decoded > MAX_PENDING:
            return self._release_broken()
        return ""

    def decode_all(self, token_ids: Sequence[int]) -> str:
        """In place of `add` for each token and then `flush`: the same text, but faster."""
        kept = [token_id for token_id in token_ids if token_id not in self._skipped]
        text = self._decode_next(kept)
        # Other decoders spread the damage of a broken byte further when they see more at once.
        if self._vocabulary.is_byte_level or REPLACEMENT not in text:
            return text
        return "".join(map(self.add, kept)) + self.flush()

    def flush(self) -> str:
        """The text that is held back. An unfinished character becomes U+FFFD."""
        if self._num_decoded == len(self._token_ids):
            return ""
        return self._release(len(self._token_ids))

    def _release_broken(self) -> str:
        """Cut a long run of broken UTF-8, which the stream would decode anew for every token."""
        decode, token_ids = self._vocabulary.decode, self._token_ids
        start, cut = self._num_decoded, len(token_ids) - MAX_UNFINISHED
        if decode(token_ids[start:cut]) + decode(token_ids[cut:]) != decode(token_ids[start:]):
            return ""  # the cut would fall inside a character
        return self._release(cut)

    def _release(self, end: int) -> str:
        """Decode up to `end` without the stream, and start a new stream there."""
        text = self._decode_next(self._token_ids[self._num_decoded : end])
        self._num_decoded = end
        self._stream = DecodeStream(self._context())
        if rest := self._token_ids[end:]:
            piece = self._stream.step(self._tokenizer, rest)
            if piece is not None:
                self._num_decoded = len(self._token_ids)
                text += piece
        return text

    def _decode_next(self, token_ids: list[int]) -> str:
        decode, context = self._vocabulary.decode, self._context()
        before, whole = decode(context), decode(context + token_ids)
        return whole[len(before) :] if whole.startswith(before) else decode(token_ids)

    def _context(self) -> list[int]:
        """The fewest decoded tokens that end the text in whole characters, if any do."""
        end = self._num_decoded
        for start in reversed(range(max(0, end - MAX_CONTEXT), end)):
            text = self._vocabulary.decode(self._token_ids[start:end])
            if text and not text.endswith(REPLACEMENT):
                return self._token_ids[start:end]
        return []
