"""The files that hold tuned settings: one JSON file for each card."""

import json
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from pagedkv.attention.tiles.rules import DecodeTiles, HeadShape, PrefillTiles
from pagedkv.errors import PagedKVError

FORMAT = 1  # raise it when a setting is added, removed or changes its meaning
MAX_SETTING = 2**16

Tiles = DecodeTiles | PrefillTiles
TILES: dict[str, type[DecodeTiles] | type[PrefillTiles]] = {
    "decode": DecodeTiles,
    "prefill": PrefillTiles,
}
_POWERS_OF_TWO = {  # and the least value of each
    "keys": 16,
    "rows": 16,
    "max_rows": 16,
    "warps": 1,
    "reduce_tile": 16,
    "reduce_warps": 1,
}


class DamagedTableError(PagedKVError):
    """A tuning file cannot be used. The message names it."""


class Entry(NamedTuple):
    """The winner for one operator and head shape at one size."""

    operator: str
    shape: HeadShape
    batch_size: int
    length: int  # the most keys in a row for decode, the most queries for prefill
    tiles: Tiles | None  # None where nothing beat the built-in rule
    us: float
    rule_us: float


def user_path(card_name: str) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    folder = Path(os.environ.get("PAGEDKV_TUNING_DIR") or cache / "pagedkv" / "tuning")
    return folder / _file_name(card_name)


def read(path: Path) -> list[Entry]:
    """A file's entries; none if it does not exist."""
    try:
        document = json.loads(path.read_bytes())
        if document["format"] != FORMAT:
            raise ValueError(f"it has format {document['format']!r}, and this is format {FORMAT}")
        return [_decode(entry) for entry in document["entries"]]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (KeyError, OSError, RecursionError, TypeError, ValueError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else error
        raise DamagedTableError(f"the tuning file {path} cannot be used: {reason}") from error


def merge(path: Path, entries: Sequence[Entry]) -> None:
    """Replace what the file has for these operators and head shapes, and keep the rest.

    Readers see the old file or the new one, and writers take turns. A damaged file raises.
    """
    from filelock import FileLock  # comes with torch; readers need no lock

    replaced = {(entry.operator, entry.shape) for entry in entries}
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        kept = [entry for entry in read(path) if (entry.operator, entry.shape) not in replaced]
        lines = ",\n".join(json.dumps(_encode(entry)) for entry in [*kept, *entries])
        _write_atomically(path, f'{{"format": {FORMAT}, "entries": [\n{lines}\n]}}\n')


def _file_name(card_name: str) -> str:
    return "-".join(re.findall(r"[a-z0-9]+", card_name.lower())) + ".json"


def _write_atomically(path: Path, text: str) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


def _encode(entry: Entry) -> dict[str, Any]:
    shape = {
        name: str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else value
        for name, value in entry.shape._asdict().items()
    }
    return entry._asdict() | {"shape": shape, "tiles": entry.tiles and entry.tiles._asdict()}


def _decode(fields: dict[str, Any]) -> Entry:
    operator, shape, settings = fields["operator"], fields["shape"], fields["tiles"]
    if operator not in TILES:
        raise ValueError(f"operator cannot be {operator!r}")
    dtypes = {name: _dtype(shape[name]) for name in ("dtype", "kv_dtype")}
    entry = Entry(**fields)._replace(
        shape=HeadShape(**(shape | dtypes)),
        tiles=None if settings is None else TILES[operator](**settings),
    )
    for record in (entry, entry.shape, entry.tiles):
        if record is not None:
            _check_fields(record)
    return entry


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"{name!r} is not a dtype")
    return dtype


def _check_fields(record: Entry | HeadShape | Tiles) -> None:
    """Refuse here what would fail later, and far less clearly, in Triton's compiler."""
    for name, value in record._asdict().items():
        kind = type(record).__annotations__[name]
        valid = isinstance(value, (int, float) if kind is float else kind)
        if valid and kind is not bool and isinstance(value, int):
            valid = not isinstance(value, bool) and _is_in_range(record, name, value)
        if not valid:
            raise ValueError(f"{name} cannot be {value!r}")


def _is_in_range(record: Entry | HeadShape | Tiles, name: str, value: int) -> bool:
    if isinstance(record, Entry | HeadShape):
        return value >= 1
    if name in _POWERS_OF_TWO:
        return _POWERS_OF_TWO[name] <= value <= MAX_SETTING and value.bit_count() == 1
    least = 0 if record._field_defaults.get(name) == 0 else 1
    return least <= value <= MAX_SETTING
