"""Find stop strings in text that arrives in pieces."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pagedkv.engine.sampling.params import SamplingParams
from pagedkv.engine.text.vocabulary import Vocabulary


class StopStrings:
    """Lets text through, except an end that may turn out to begin a stop string."""

    __slots__ = ("_first_characters", "_held", "_include", "_stops", "matched")

    def __init__(self, stops: Sequence[str], *, include: bool) -> None:
        self._stops = stops
        self._include = include
        self._first_characters = {stop[0] for stop in stops}
        self._held = ""
        self.matched: str | None = None

    def add(self, piece: str, *, may_stop: bool = True) -> str:
        """The text that is now certain. If `matched` has been set, it is the last."""
        if not self._held and self._first_characters.isdisjoint(piece):
            return piece
        text = self._held + piece
        if may_stop and (match := self._first_match(text)):
            end, start, self.matched = match
            self._held = ""
            return text[: end if self._include else start]
        certain = self._num_certain(text)
        self._held = text[certain:]
        return text[:certain]

    def flush(self) -> str:
        """The text that is held back."""
        held, self._held = self._held, ""
        return held

    def _first_match(self, text: str) -> tuple[int, int, str] | None:
        """(end, start, string) of the match that ends first; the longest, if several do.

        Choosing by the end makes the result the same however the text is cut into tokens.
        """
        matches = []
        for stop in self._stops:
            start = text.find(stop, max(0, len(self._held) - len(stop) + 1))
            if start >= 0:
                matches.append((start + len(stop), start, stop))
        return min(matches, default=None)

    def _num_certain(self, text: str) -> int:
        for start, character in enumerate(text):
            if character in self._first_characters:
                tail = text[start:]
                if any(stop.startswith(tail) for stop in self._stops):
                    return start
        return len(text)


class SpecialStops(NamedTuple):
    """The stop strings that spell special tokens which the text leaves out."""

    stops: Sequence[str]
    texts: Mapping[int, str]  # of those tokens


def special_stops(vocabulary: Vocabulary | None, params: SamplingParams) -> SpecialStops:
    if vocabulary is None or not params.stop or not params.skip_special_tokens:
        return SpecialStops((), {})
    spelt = {stop: vocabulary.specials_in(stop) for stop in params.stop}
    texts = {token_id: text for each in spelt.values() for token_id, text in each.items()}
    return SpecialStops([stop for stop in spelt if spelt[stop]], texts)


class Hidden(str):
    """The text of a special token, which stop strings may match though it is not shown."""


class SpecialStopStrings:
    """`StopStrings` for a text that leaves out special tokens, when stop strings spell some.

    It searches the text as it is shown, and also with those tokens written in. Only the stop
    strings that spell one search the second, so that "end" does not match within <|endoftext|>.
    """

    def __init__(self, stops: Sequence[str], special: Sequence[str], *, include: bool) -> None:
        """`special` are those of `stops` that spell a special token."""
        self._shown = StopStrings(stops, include=False)
        self._written = StopStrings(special, include=False)
        self._include = include
        self._first_characters = {stop[0] for stop in stops}
        self._held = ""
        self._shown_passed = self._written_passed = 0  # how much of `_held` each has let through
        self._is_shown = bytearray()  # for each character that `_written` holds back
        self.matched: str | None = None

    def add(self, piece: str, *, may_stop: bool = True) -> str:
        """As `StopStrings.add`, but a piece may be `Hidden`."""
        if self.matched is not None:
            return ""
        is_shown = not isinstance(piece, Hidden)
        if is_shown:
            if not (self._held or self._is_shown) and self._first_characters.isdisjoint(piece):
                return piece
            self._held += piece
            self._shown_passed += len(self._shown.add(piece, may_stop=may_stop))
        self._is_shown += bytes([is_shown]) * len(piece)
        passed = len(self._written.add(piece, may_stop=may_stop))
        self._written_passed += self._is_shown.count(True, 0, passed)
        del self._is_shown[:passed]

        matches = []
        if stop := self._shown.matched:
            matches.append((self._shown_passed + len(stop), self._shown_passed, stop))
        if stop := self._written.matched:
            length = self._is_shown.count(True, 0, len(stop))
            matches.append((self._written_passed + length, self._written_passed, stop))
        if matches:
            _, start, self.matched = min(matches)
            return self.flush()[:start] + (self.matched if self._include else "")

        certain = min(self._shown_passed, self._written_passed)
        self._shown_passed -= certain
        self._written_passed -= certain
        text, self._held = self._held[:certain], self._held[certain:]
        return text

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
