"""The bytes that each token stands for. All text is made from these."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import ByteLevel

from pagedkv.errors import InvalidArgumentError

REPLACEMENT = "\ufffd"  # what broken or unfinished UTF-8 decodes to

# In the byte-level alphabet a visible byte is itself, and the others count up from U+0100.
_ALPHABET = frozenset(ByteLevel.alphabet())
_INVISIBLE = dict(enumerate((byte for byte in range(256) if chr(byte) not in _ALPHABET), 256))
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Vocabulary:
    """What all requests need of a tokenizer, looked up once. Any thread may use it.

    The tokenizers library decodes only to text, in which a part of a character is lost.
    """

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
        decoder = backend.decoder
        self._join: Callable[[list[str]], str] = " ".join if decoder is None else decoder.decode
        self._is_byte_level = self._join(["Ã", "©"]) == "é"  # also as one step of several
        self._tail = len(self._join(["a", "a"])) - 1
        # A token as it reads in mid-text. Reading a large vocabulary whole would slow the start.
        self.token_bytes: Callable[[int], bytes] = functools.cache(self._read)
        self._special_texts = {each: added[each].content for each in self.special_ids}
        # The special tokens that a stop string spells. Most requests repeat another's stops.
        self.specials_in = functools.lru_cache(maxsize=1024)(self._find_specials)

    def opening_bytes(self, token_id: int) -> bytes:
        """A token as it reads at the start of a text, where SentencePiece's word mark is silent."""
        data, piece = self.token_bytes(token_id), self.tokenizer.id_to_token(token_id)
        if piece is None or not data.startswith(b" "):
            return data
        is_marked = self._join([piece, "a"])[: -self._tail] != self._in_mid_text(piece)
        return data[1:] if is_marked else data

    def _find_specials(self, text: str) -> Mapping[int, str]:
        return {each: special for each, special in self._special_texts.items() if special in text}

    def _read(self, token_id: int) -> bytes:
        piece = self.tokenizer.id_to_token(token_id)
        if piece is None:  # a model's vocabulary is often padded beyond its tokenizer's
            return b""
        is_added = token_id in self.special_ids or not self.tokenizer.model.id_to_token(token_id)
        # An added token is plain text, but a byte-level decoder takes its letters for bytes too.
        if self._is_byte_level and (is_added or not _ALPHABET.issuperset(piece)):
            return piece.encode()
        text = self._in_mid_text(piece)
        if self._is_byte_level and REPLACEMENT in text:
            return piece.translate(_INVISIBLE).encode("latin-1")
        if text == REPLACEMENT and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        return text.encode()

    def _in_mid_text(self, piece: str) -> str:
        return self._join(["a", piece, "a"])[1 : -self._tail]
