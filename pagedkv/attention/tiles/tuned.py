"""The settings that a call gets: tuned ones where a file has them, or else the rule's."""

import contextlib
import functools
import math
import warnings
from collections.abc import Iterator
from typing import cast

from pagedkv.attention.tiles import rules, table
from pagedkv.attention.tiles.rules import DecodeTiles, HeadShape, PrefillTiles
from pagedkv.attention.tiles.table import Entry, Tiles
from pagedkv.gpu import prepared
from pagedkv.gpu.runtime import Hardware

_forced: Tiles | None = None


@functools.lru_cache(maxsize=4096)
def decode_tiles(
    card: Hardware, shape: HeadShape, batch_size: int, max_seq_len: int
) -> DecodeTiles:
    found = _find_decode(card, shape, batch_size, max_seq_len)
    return found or rules.decode_rule(card, shape, 1, batch_size)


@functools.lru_cache(maxsize=4096)
def prefill_tiles(card: Hardware, shape: HeadShape, max_query_len: int) -> PrefillTiles:
    """Of a prefill or dense call."""
    return _find_prefill(card, shape, max_query_len) or rules.prefill_rule(card, shape)


def _find_decode(
    card: Hardware, shape: HeadShape, batch_size: int, max_seq_len: int
) -> DecodeTiles | None:
    if isinstance(_forced, DecodeTiles):
        return _forced
    entry = _nearest(card, "decode", shape, batch_size, max_seq_len)
    if entry is None or not isinstance(entry.tiles, DecodeTiles):
        return None
    if max_seq_len > entry.length or batch_size < entry.batch_size:
        # Too few splits cost several times over, so a count serves no longer or fewer rows.
        return entry.tiles._replace(num_splits=None)
    return entry.tiles


def _find_prefill(card: Hardware, shape: HeadShape, max_query_len: int) -> PrefillTiles | None:
    if isinstance(_forced, PrefillTiles):
        return _forced
    entry = _nearest(card, "prefill", shape, 1, max_query_len)
    return cast(PrefillTiles | None, entry and entry.tiles)


@contextlib.contextmanager
def forced(settings: Tiles) -> Iterator[None]:
    """Make every call of these settings' operator use them, in all threads: for the sweep."""
    global _forced
    before, _forced = _forced, settings
    _forget_answers()
    try:
        yield
    finally:
        _forced = before
        _forget_answers()


def reload() -> None:
    """Read the files again at the next call."""
    _entries.cache_clear()
    _forget_answers()


def _forget_answers() -> None:
    decode_tiles.cache_clear()
    prefill_tiles.cache_clear()
    prepared.forget()


def _nearest(
    card: Hardware, operator: str, shape: HeadShape, batch_size: int, length: int
) -> Entry | None:
    """Sizes are compared by ratio. Head shapes must be equal, since tiles that fit one may not."""

    def distance(entry: Entry) -> float:
        return math.hypot(
            math.log(max(batch_size, 1) / entry.batch_size), math.log(max(length, 1) / entry.length)
        )

    return min(_entries(card.name).get((operator, shape), ()), key=distance, default=None)


@functools.cache
def _entries(card_name: str) -> dict[tuple[str, HeadShape], list[Entry]]:
    """The user's entries, by operator and head shape."""
    found: dict[tuple[str, HeadShape], list[Entry]] = {}
    try:
        for entry in table.read(table.user_path(card_name)):
            found.setdefault((entry.operator, entry.shape), []).append(entry)
    except table.DamagedTableError as error:
        advice = "Using the built-in rules. Delete the file, and run `pagedkv tune` again."
        warnings.warn(f"{error}. {advice}", RuntimeWarning, stacklevel=2)
    return found
