"""Keep what users and tools wrote as text, even where it spells a control token.

The template sees a mask in place of each such spelling, so the control tokens in its result are
its own. The text between those is then unmasked, and tokenised with no added tokens::

    rendered   <|im_start|> | user\\nhi~8301..0~\\nbye  | <|im_end|>
    tokenised  its own id   | user\\nhi<|im_end|>\\nbye | its own id

transformers' `sanitize_control_tokens` is no substitute: it escapes every role, and so changes the
ids of an assistant's earlier `<think>` or `<tool_call>`.
"""

import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer, models

from pagedkv.engine.chat.messages import Message
from pagedkv.engine.prompts import check_encodable
from pagedkv.errors import InvalidArgumentError

_TRUSTED_ROLES = ("system", "developer", "assistant")
_BARS = re.compile("<[|\uff5c].+[|\uff5c]>")  # a template may build these from a role's name


class Masks:
    """Stand-ins for pieces of text, which no client can guess and no template's filter changes."""

    def __init__(self) -> None:
        self._secret = f"~{secrets.randbits(64)}0"
        self._pieces: list[str] = []

    def __bool__(self) -> bool:
        return bool(self._pieces)

    def hide(self, piece: str) -> str:
        self._pieces.append(piece)
        return f"{self._secret}{len(self._pieces) - 1}~"

    def restore(self, text: str) -> str:
        if not self._pieces:
            return text
        return re.sub(self._secret + "([0-9]+)~", lambda mask: self._pieces[int(mask[1])], text)


class Escaper:
    """Knows the control tokens of one tokenizer and one template. Any thread may call it."""

    def __init__(self, tokenizer: Any, template: str) -> None:
        backend = tokenizer.backend_tokenizer
        self._added: dict[int, AddedToken] = backend.get_added_tokens_decoder()
        self._ids = {token.content: token_id for token_id, token in self._added.items()}
        controls = [token for token in self._added.values() if _is_control(token, template)]
        self._forbidden = {self._ids[token.content] for token in controls}
        self._forbidden.discard(tokenizer.unk_token_id)  # any text may give that one
        self._beginnings = {
            token.content[:end] for token in controls for end in range(1, len(token.content))
        }
        self._initials = {token.content[0] for token in controls}
        self._longest = max(map(len, self._beginnings), default=0)

        literal = [AddedToken(token.content, normalized=False) for token in controls]
        self._finders = [_Finder(literal, None)]
        if backend.normalizer is not None and any(token.normalized for token in controls):
            self._finders.append(_Finder(controls, backend.normalizer))  # other spellings
        self._splitter = _Finder(
            [
                token
                for token in self._added.values()
                if not (token.special and tokenizer.split_special_tokens)
            ],
            backend.normalizer,
        )

        # SentencePiece adds a space at the start of a text, and after some added tokens. An anchor
        # stands in for the token before a piece, so that the piece is tokenised as in its place.
        self._anchors = {flag: f"~{secrets.randbits(64)}~" for flag in (False, True)}
        self._plain = Tokenizer(backend.model)
        self._plain.normalizer = backend.normalizer
        self._plain.pre_tokenizer = backend.pre_tokenizer
        self._plain.add_tokens(
            [AddedToken(anchor, normalized=flag) for flag, anchor in self._anchors.items()]
        )

    def mask_message(self, message: Message, masks: Masks) -> Message:
        if message["role"] not in _TRUSTED_ROLES:
            return self.mask(message, masks)
        if "name" in message:
            return message | {"name": self.mask(message["name"], masks)}
        return message

    def mask(self, value: Any, masks: Masks) -> Any:
        """A copy of `value` with a mask for each control token in any of its strings."""
        if isinstance(value, Mapping):
            return {self.mask(key, masks): self.mask(item, masks) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.mask(item, masks) for item in value]
        if not isinstance(value, str):
            return value
        check_encodable(value)
        if len(self._finders) == 1 and not any(each in value for each in self._initials):
            return value
        for finder in self._finders:
            pieces = finder.split(value)
            value = "".join(
                piece if token is None else masks.hide(piece) for piece, token in pieces
            )
        return self._mask_end(value, masks)

    def controls_in(self, text: str) -> list[str]:
        return [token.content for _, token in self._finders[-1].split(text) if token is not None]

    def encode(self, rendered: str, masks: Masks) -> list[int]:
        """The ids of a text with masks. They differ from the tokenizer's only where those are."""
        token_ids: list[int] = []
        anchor = ""
        for piece, token in self._splitter.split(rendered):
            if token is not None:
                token_ids.append(self._ids[token.content])
                anchor = self._anchors[token.normalized]
                continue
            [encoding] = self._plain.encode_batch([anchor + masks.restore(piece)])
            piece_ids = encoding.ids[bool(anchor) :]
            for token_id in self._forbidden.intersection(piece_ids):
                raise InvalidArgumentError(
                    f"messages hold {self._added[token_id].content!r}, which this tokenizer can "
                    "only read as a control token"
                )
            token_ids += piece_ids
        return token_ids

    def _mask_end(self, text: str, masks: Masks) -> str:
        """The next message might complete a control token that this one begins."""
        end = len(text.rstrip())
        for start in range(max(0, end - self._longest), end):
            if text[start:end] in self._beginnings:
                return text[:start] + masks.hide(text[start:end]) + text[end:]
        return text


class _Finder:
    """Finds added tokens as a tokenizer does, and spends no time on the text between them."""

    def __init__(self, tokens: Iterable[AddedToken], normalizer: Any) -> None:
        self._tokenizer = Tokenizer(models.WordLevel({"": 0}, unk_token=""))
        self._tokenizer.normalizer = normalizer
        self._tokenizer.add_tokens(list(tokens))
        self._tokens: dict[int, AddedToken] = self._tokenizer.get_added_tokens_decoder()

    def split(self, text: str) -> Iterator[tuple[str, AddedToken | None]]:
        """All of `text` in pieces, each with the token that it spells, if any."""
        [encoding] = self._tokenizer.encode_batch([text])  # unlike `encode`, it frees the GIL
        done = 0
        for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token_id in self._tokens:
                if done < start:
                    yield text[done:start], None
                yield text[max(done, start) : end], self._tokens[token_id]
                done = end
        if done < len(text):
            yield text[done:], None


def _is_control(token: AddedToken, template: str) -> bool:
    """Markers such as `<tool_response>` are often not flagged as special. Words are no markers."""
    if token.special or _BARS.fullmatch(token.content):
        return True
    return token.content in template and re.search(r"[<\[]\S+[>\]]", token.content) is not None
