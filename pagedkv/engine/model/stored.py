"""Find each tensor in a checkpoint's safetensors files."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pagedkv.engine.model.checkpoint import WEIGHTS_INDEX, WeightFiles
from pagedkv.engine.model.settings import unreadable
from pagedkv.errors import CheckpointError


class StoredTensor(NamedTuple):
    name: str
    path: Path
    file: Any

    @property
    def format(self) -> str:
        return self.file.get_slice(self.name).get_dtype()

    @property
    def shape(self) -> list[int]:
        return self.file.get_slice(self.name).get_shape()

    def read(self) -> Tensor:
        return self.file.get_tensor(self.name)

    def equals(self, other: "StoredTensor") -> bool:
        return self is other or torch.equal(self.read(), other.read())


@contextlib.contextmanager
def open_tensors(files: WeightFiles) -> Iterator[dict[str, StoredTensor]]:
    """Every tensor by its name. They can be read until the block ends."""
    with contextlib.ExitStack() as stack:
        copies = defaultdict(list)
        for path in files.paths:
            file = stack.enter_context(_open(path))
            for name in file.keys():  # noqa: SIM118 (it is not a dict)
                copies[name].append(StoredTensor(name, path, file))
        yield {name: _choose(each, files.weight_map.get(name)) for name, each in copies.items()}


def _open(path: Path) -> Any:
    try:
        path.open("rb").close()  # safetensors calls any file that it cannot open missing
        return safe_open(path, framework="pt")
    except OSError as error:
        raise unreadable(path, error) from error
    except SafetensorError as error:
        raise CheckpointError(f"the weight file {path} is damaged: {error}") from error


def _choose(copies: list[StoredTensor], indexed_file: str | None) -> StoredTensor:
    """A shard that was patched or saved again may leave a stale copy in another."""
    for copy in copies:
        if copy.path.name == indexed_file:
            return copy
    first, *others = copies
    for other in others:
        if not first.equals(other):
            raise CheckpointError(
                f"the weight {first.name} is in {first.path.name} and {other.path.name} with "
                f"different values, and {first.path.parent / WEIGHTS_INDEX} names neither"
            )
    return first
