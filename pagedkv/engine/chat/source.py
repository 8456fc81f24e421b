"""Read a text that arrives in pieces as if it were all there.

Each method is a generator that yields while it cannot yet tell its result. So whatever is written
with them gives the same result however the text is cut.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

Result = TypeVar("Result")
Waiting = Generator[None, None, Result]

MAX_DEPTH = 200  # far from where Python's parser runs out of stack

_SPACE = re.compile(r"\s*")
_IN_STRING = re.compile(r'[^"\\\n]*')
_BETWEEN_STRINGS = re.compile(r"[\w\s.,:+-]*")


class Source:
    """Methods return the text that they have passed, which is empty if there was no match."""

    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self.has_ended = False
        self.is_cut_short = False  # it has ended, but not by the model's own choice

    def add(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def peek(self) -> Waiting[str]:
        """The next character, which stays unread."""
        while self._at == len(self._text) and not self.has_ended:
            yield
        return self._text[self._at : self._at + 1]

    def take(self, word: str) -> Waiting[str]:
        while not self._text.startswith(word, self._at):
            if self.has_ended or not word.startswith(self._text[self._at : self._at + len(word)]):
                return ""
            yield
        self._at += len(word)
        return word

    def span(self, run: re.Pattern[str] = _SPACE) -> Waiting[str]:
        """`run` is a class of characters with a star."""
        pieces = []
        while True:
            match = run.match(self._text, self._at)
            assert match is not None
            pieces.append(match[0])
            self._at = match.end()
            if self._at < len(self._text) or self.has_ended:
                return "".join(pieces)
            yield

    def until(self, markers: tuple[str, ...], write: Callable[[str], object]) -> Waiting[str]:
        """Give `write` all before the first of `markers`, or the end, and return that marker."""
        whole, begun = _patterns(markers)
        while True:
            text, start = self._text, self._at
            if match := whole.search(text, start):
                write(text[start : match.start()])
                self._at = match.end()
                return match[0]
            held = None if self.has_ended else begun.search(text, start)
            self._at = held.start() if held else len(text)
            write(text[start : self._at])
            if self.has_ended:
                return ""
            yield

    def collect(self, markers: tuple[str, ...]) -> Waiting[tuple[str, str]]:
        """The text before the first of `markers`, and that marker."""
        pieces: list[str] = []
        marker = yield from self.until(markers, pieces.append)
        return "".join(pieces), marker

    def json(self) -> Waiting[str]:
        """An object or array, up to its last bracket or the first thing that JSON cannot hold.

        A search for the marker after it would stop within a string that spells one.
        """
        pieces: list[str] = []
        depth, is_in_string, expected = 0, False, "{["
        while (character := (yield from self.peek())) and character in expected:
            pieces.append((yield from self.take(character)))
            if character == "\\":
                pieces.append((yield from self.take((yield from self.peek()))))
            is_in_string ^= character == '"'
            depth += (character in "{[") - (character in "}]")
            if not 0 < depth <= MAX_DEPTH:
                break
            expected = '"\\' if is_in_string else '"{[]}'
            pieces.append((yield from self.span(_IN_STRING if is_in_string else _BETWEEN_STRINGS)))
        return "".join(pieces)


@functools.cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """For any of `markers`, and for the beginning of one at the end of a text."""
    beginnings = {marker[:end] for marker in markers for end in range(1, len(marker))}
    return (
        re.compile("|".join(map(re.escape, markers)) or "(?!)"),
        re.compile("(?:" + ("|".join(map(re.escape, sorted(beginnings))) or "(?!)") + r")\Z"),
    )
