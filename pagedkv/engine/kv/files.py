"""A prefix's K and V as a safetensors file. docs/kv-reuse.md describes the format."""

import hashlib
import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from pagedkv.engine.kv.identity import Identity, digest_tensors
from pagedkv.errors import KVFileError

FORMAT, VERSION = "pagedkv.kv", "1"
_OWN_KEYS = ("format", "version", "root", "checksum")
_DIGESTS = {
    "layers": "other layers",
    "config": "another config, such as other RoPE settings, or run by another implementation",
    "weights": "other weights",
}


class SavedKV(NamedTuple):
    """What a file holds, in host memory."""

    identity: Identity
    root: bytes
    """The parent of the first block's key, which stands for the salt."""
    tensors: dict[str, Tensor]
    source: str = ""

    def check_origin(self, ours: Identity) -> None:
        for name, value in ours.items():
            if (theirs := self.identity.get(name)) == value:
                continue
            if name in _DIGESTS:
                raise KVFileError(f"{self.source} is of a model with {_DIGESTS[name]}")
            raise KVFileError(
                f"{self.source} was made with {name} {theirs or 'off'}, but here it is {value}"
            )


def checked_target(path: Any) -> Path:
    """Refuse before anything is computed. A link is followed, and so stays a link."""
    target = _as_path(path).resolve()
    if not os.path.isdir(target.parent):
        raise KVFileError(f"cannot write {target}: {target.parent} is not a folder")
    if os.path.exists(target) and not os.path.isfile(target):
        raise KVFileError(f"cannot write {target}: it is not a regular file")
    return target


def write(saved: SavedKV, target: Path) -> int:
    """The file appears whole or not at all, and only its owner can read it. Counts its tokens."""
    metadata = {"format": FORMAT, "version": VERSION, "root": saved.root.hex(), **saved.identity}
    metadata["checksum"] = _checksum(metadata, saved.tensors)
    try:
        with tempfile.TemporaryDirectory(prefix=".pagedkv-", dir=target.parent) as folder:
            partial = Path(folder, "partial")
            save_file(saved.tensors, partial, metadata)
            partial.chmod(0o600)
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
            partial.replace(target)
    except (OSError, SafetensorError) as error:
        raise KVFileError(f"cannot write {target}: {error}") from error
    return len(saved.tensors["token_ids"])


def read(given: Any) -> SavedKV:
    path = _as_path(given)
    if not os.path.isfile(path):
        cause = "is not a regular file" if os.path.exists(path) else "does not exist"
        raise KVFileError(f"{path} {cause}")
    try:
        path.open("rb").close()  # safetensors calls any file that it cannot open missing
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            _check_format(path, metadata)
            # Copies, so that what is checked is what is used, whatever happens to the file.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except OSError as error:
        raise KVFileError(f"cannot read {path}: {error}") from error
    except (SafetensorError, RuntimeError) as error:
        raise KVFileError(f"{path} is damaged, or is no safetensors file: {error}") from error
    is_whole = metadata.get("checksum") == _checksum(metadata, tensors)
    if not is_whole or not re.fullmatch("[0-9a-f]{64}", metadata.get("root", "")):
        raise KVFileError(f"{path} is damaged: its contents do not match its checksum")
    identity = {name: value for name, value in metadata.items() if name not in _OWN_KEYS}
    return SavedKV(identity, bytes.fromhex(metadata["root"]), tensors, str(path))


def _as_path(path: Any) -> Path:
    name = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(name, str) or not name or "\0" in name:
        raise KVFileError(f"path must name a file, not {path!r}")
    return Path(os.path.expanduser(name))


def _check_format(path: Path, metadata: dict[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise KVFileError(f"{path} is a safetensors file, but not one from export_kv")
    if (version := metadata.get("version")) != VERSION:
        raise KVFileError(f"{path} has format version {version}, but this release reads {VERSION}")


def _checksum(metadata: dict[str, str], tensors: dict[str, Tensor]) -> str:
    others = {name: value for name, value in metadata.items() if name != "checksum"}
    text = json.dumps(others, sort_keys=True) + digest_tensors(tensors)
    return hashlib.sha256(text.encode()).hexdigest()
