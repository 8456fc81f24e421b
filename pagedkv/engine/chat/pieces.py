"""What a reply is made of: thinking, content and tool calls."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

CONTENT, REASONING = "content", "reasoning_content"


class Text(NamedTuple):
    kind: str  # the message's field: CONTENT or REASONING
    text: str


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: str  # a JSON object, as text
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(12)}", compare=False)


Piece = Text | ToolCall


class Writer:
    """Collects a reply's pieces, without the white space that only sets a marker off."""

    def __init__(self, max_calls: float) -> None:
        self.num_calls = 0
        self._max_calls = max_calls
        self._pieces: list[Piece] = []
        self._spaces: dict[str, list[str]] = {CONTENT: [], REASONING: []}  # held until text follows
        self._begun: set[str] = set()
        self._has_marker = self._ends_with_marker = False

    def content(self, text: str) -> None:
        self._write(CONTENT, text)

    def thinking(self, text: str) -> None:
        self._write(REASONING, text)

    def marker(self) -> None:
        self._has_marker = self._ends_with_marker = True

    def has_room(self, num_calls: int) -> bool:
        return self.num_calls + num_calls <= self._max_calls

    def calls(self, calls: Sequence[ToolCall], written: str) -> None:
        """If there are none, or more than are allowed, what the model wrote is content."""
        if calls and self.has_room(len(calls)):
            self.num_calls += len(calls)
            self._pieces += calls
            self.marker()
        else:
            self.content(written)

    def finish(self) -> None:
        if not self._ends_with_marker and (space := "".join(self._spaces[CONTENT])):
            self._pieces.append(Text(CONTENT, space))

    def take(self) -> list[Piece]:
        pieces, self._pieces = self._pieces, []
        return pieces

    def _write(self, kind: str, text: str) -> None:
        words = text.rstrip()
        if words:
            shown = "".join(self._spaces[kind]) + words
            if self._has_marker and kind not in self._begun:
                shown = shown.lstrip()
            self._pieces.append(Text(kind, shown))
            self._begun.add(kind)
            self._spaces[kind].clear()
            self._ends_with_marker = kind != CONTENT
        if len(words) < len(text):
            self._spaces[kind].append(text[len(words) :])


def fields_of(pieces: Iterable[Piece]) -> dict[str, Any]:
    """Those fields of a message in OpenAI's format that `pieces` add to."""
    fields: dict[str, list[Any]] = {}
    for piece in pieces:
        if isinstance(piece, Text):
            fields.setdefault(piece.kind, []).append(piece.text)
        else:
            function = {"name": piece.name, "arguments": piece.arguments}
            call = {"id": piece.id, "type": "function", "function": function}
            fields.setdefault("tool_calls", []).append(call)
    return {key: each if key == "tool_calls" else "".join(each) for key, each in fields.items()}
