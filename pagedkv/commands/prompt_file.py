"""Read prompts from a text, JSONL or JSON file, as any editor or system may have saved it."""

import codecs
import json
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

from pagedkv.engine.json_keys import RivalKeysError, without_rival_keys
from pagedkv.errors import InvalidArgumentError

_JSONL_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv")
_ENCODINGS = {  # UTF-32's little-endian mark begins with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_LINE_END = re.compile("\r*\n|\r")  # str.splitlines would also cut at characters inside a prompt

# Beginnings that no line of text or of JSONL has: JSON spread over lines, or an array of objects.
_DOCUMENT_START = re.compile(r'\s*(\[ *\n\s*["{\[]|\{ *\n\s*"|\[\s*\{\s*")')


class Record(NamedTuple):
    """One prompt and its options, with the place to name if they are refused."""

    place: str
    fields: dict[str, Any]


def read_records(path: str, file_format: str | None) -> list[Record]:
    """A record for each line that is not blank, or each entry of a JSON array.

    The path "-" is the standard input.
    """
    name = "standard input" if path == "-" else path
    data = sys.stdin.buffer.read() if path == "-" else Path(path).expanduser().read_bytes()
    # Files that were joined have a mark at each seam.
    lines = [line.lstrip("\ufeff") for line in _LINE_END.split(_decode(data, name))]
    text = "\n".join(lines)
    filled = {number: line for number, line in enumerate(lines, start=1) if line.strip()}
    values: dict[str, Any]
    if (file_format or _guess_format(path, text)) == "text":
        values = {f"line {number}": line for number, line in filled.items()}
    elif text.lstrip().startswith("[") or _DOCUMENT_START.match(text):
        document = _parse(text, name, 1, "it must be one JSON array, or JSONL")
        entries = document if isinstance(document, list) else [document]
        values = {f"entry {index}": entry for index, entry in enumerate(entries)}
    else:
        values = {
            f"line {number}": _parse(line, name, number, "each line must be one JSON value")
            for number, line in filled.items()
        }
    if not values:
        raise InvalidArgumentError(f"{name} has no prompts")
    return [_record(f"{name}, {place}", value) for place, value in values.items()]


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


def _guess_format(path: str, text: str) -> str:
    suffix = Path(path).suffix.lower()
    is_json = suffix in _JSONL_SUFFIXES or (suffix != ".txt" and _looks_like_json(text))
    if suffix in _TABLE_SUFFIXES and not is_json:
        print(
            f"pagedkv: warning: {path} is not read as a table: each whole line is a prompt, the "
            "header too. Convert it to JSONL, or confirm with --input-format text",
            file=sys.stderr,
        )
    return "jsonl" if is_json else "text"


def _looks_like_json(text: str) -> bool:
    if re.match(r'\s*\{\s*"', text) or _DOCUMENT_START.match(text):
        return True
    try:  # a line of text may begin with [" too, but is then no JSON
        return bool(re.match(r'\s*\[\s*"', text) and json.loads(text))
    except (ValueError, RecursionError):
        return False


def _parse(text: str, name: str, first_line: int, expected: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=without_rival_keys)
    except RivalKeysError as error:
        place = name if "\n" in text.strip() else f"{name}, line {first_line}"
        raise InvalidArgumentError(f"{place}: {error}") from None
    except json.JSONDecodeError as error:
        place = f"{name}, line {first_line + error.lineno - 1}, column {error.colno}"
        reason = error.msg.removesuffix(" at")
        raise InvalidArgumentError(f"{place}: {reason}; {expected}") from None
    except (ValueError, RecursionError):
        raise InvalidArgumentError(
            f"{name}, line {first_line}: a value is too long or too deeply nested"
        ) from None


def _record(place: str, value: Any) -> Record:
    if not isinstance(value, str | dict):
        raise InvalidArgumentError(f"{place}: a prompt must be a JSON object or string")
    return Record(place, {"prompt": value} if isinstance(value, str) else value)
