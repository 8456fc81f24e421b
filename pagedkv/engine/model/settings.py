"""Checked reading of a checkpoint's files, and of the values in its JSON."""

import json
import math
import os
import warnings
from pathlib import Path
from typing import Any

from pagedkv.engine.json_keys import without_rival_keys
from pagedkv.errors import CheckpointError

MAX_COUNT = 2**31 - 1


class Settings:
    """A JSON object, in which a null counts as absent. Errors name `source` and the key."""

    def __init__(self, values: Any, source: str) -> None:
        if not isinstance(values, dict):
            raise CheckpointError(f"{source} must be a JSON object")
        self.values = values
        self.source = source

    @classmethod
    def read(cls, path: Path) -> "Settings":
        content = read_file(path)
        try:
            values = json.loads(content, object_pairs_hook=without_rival_keys)
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{path} is not valid JSON: {error}") from error
        return cls(values, str(path))

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def section(self, key: str) -> "Settings":
        return Settings(self.get(key, {}), f"{key} in {self.source}")

    def count(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value <= MAX_COUNT:
            raise self.wrong(key, f"an integer from {least} to {MAX_COUNT:,}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.wrong(key, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self.wrong(key, "true or false")
        return value

    def token_ids(self, key: str) -> list[int]:
        value = self.get(key, [])
        token_ids = value if isinstance(value, list) else [value]
        if any(type(token) is not int for token in token_ids):
            raise self.wrong(key, "a token id or a list of them")
        return token_ids

    def wrong(self, key: str, expected: str) -> CheckpointError:
        found = "missing" if self.get(key) is None else repr(self.values[key])
        return CheckpointError(f"{self.source}: {key} must be {expected}, but is {found}")


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from error


def read_text(path: Path) -> str:
    """Without a byte-order mark, and with every line ending as a newline."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise unreadable(path, error) from error
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is not UTF-8 text: {error}") from error


def unreadable(path: Path, error: OSError) -> CheckpointError:
    link = f" (it is a link to {path.readlink()})" if os.path.islink(path) else ""
    return CheckpointError(f"cannot read {path}: {error.strerror or error}{link}")


def warn(message: str) -> None:
    """Say that a checkpoint loads, but perhaps not as its owner meant."""
    warnings.warn(message, RuntimeWarning, stacklevel=2)
