"""Read prompts from a text or JSONL file, as any editor or system may have saved it."""

import codecs
import json
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

from pagedkv.errors import InvalidArgumentError

_JSONL_SUFFIXES = (".jsonl", ".ndjson", ".json")
_ENCODINGS = {  # UTF-32's little-endian mark begins with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_LINE_END = re.compile("\r*\n|\r")  # str.splitlines would also cut at characters inside a prompt


class Record(NamedTuple):
    """One prompt and its options, with the place to name if they are refused."""

    place: str
    fields: dict[str, Any]


def read_records(path: str, file_format: str | None) -> list[Record]:
    """A record for each line that is not blank. The path "-" is the standard input."""
    name = "standard input" if path == "-" else path
    data = sys.stdin.buffer.read() if path == "-" else Path(path).expanduser().read_bytes()
    lines = {}
    for number, line in enumerate(_LINE_END.split(_decode(data, name)), start=1):
        line = line.lstrip("\ufeff")  # files that were joined have a mark at each seam
        if line.strip():
            lines[f"{name}, line {number}"] = line
    if not lines:
        raise InvalidArgumentError(f"{name} has no prompts")
    if (file_format or _guess_format(path, next(iter(lines.values())))) == "text":
        return [Record(place, {"prompt": line}) for place, line in lines.items()]
    return [Record(place, _parse(line, place)) for place, line in lines.items()]


def _decode(data: bytes, name: str) -> str:
    encoding = next((each for mark, each in _ENCODINGS.items() if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        number = len(_LINE_END.split(data[: error.start].decode(encoding, "replace")))
        raise InvalidArgumentError(
            f"{name}, line {number}: not {encoding.upper()} text; save the file as UTF-8"
        ) from None
    if "\0" in text:
        raise InvalidArgumentError(f"{name} has NUL bytes, so it is not text; save it as UTF-8")
    return text.removesuffix("\x1a")  # the end-of-file mark that Windows' `copy` appends


def _guess_format(path: str, first_line: str) -> str:
    suffix = Path(path).suffix.lower()
    looks_like_json = suffix != ".txt" and re.match(r'\s*\{\s*"', first_line)
    return "jsonl" if suffix in _JSONL_SUFFIXES or looks_like_json else "text"


def _parse(line: str, place: str) -> dict[str, Any]:
    expected = "each line must be one JSON object or string"
    try:
        value = json.loads(line)
    except json.JSONDecodeError as error:
        raise InvalidArgumentError(
            f"{place}, column {error.colno}: {error.msg.removesuffix(' at')}; {expected}"
        ) from None
    except (ValueError, RecursionError):
        raise InvalidArgumentError(f"{place}: a value is too long or too deeply nested") from None
    if isinstance(value, str):
        return {"prompt": value}
    if not isinstance(value, dict):
        raise InvalidArgumentError(f"{place}: {expected}")
    return value
