"""Find stop strings in text that arrives in pieces."""

from collections.abc import Sequence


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
