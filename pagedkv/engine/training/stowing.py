"""Move a model's tensors to host memory and back, while every view of them stays valid."""

from typing import Any

import torch
from torch import Tensor

from pagedkv.cache import host_memory
from pagedkv.engine.model_tensors import leaves
from pagedkv.errors import InvalidArgumentError


class Stowed:
    """A stowed tensor's storage is empty. Both moves can be repeated after an interrupt."""

    def __init__(self, model: Any, device: torch.device) -> None:
        tensors = (leaf for _, leaf in leaves(model) if isinstance(leaf, Tensor))
        storages = (each.untyped_storage() for each in tensors if each.device == device)
        self._storages = [*{each.data_ptr(): each for each in storages if each.nbytes()}.values()]
        self._copies: dict[int, Tensor] = {}
        needed, free = sum(each.nbytes() for each in self._storages), host_memory.free_bytes()
        if needed > free:
            raise InvalidArgumentError(
                f"level 2 keeps the weights in host memory, but they take {needed:,} bytes and "
                f"{free:,} are free"
            )

    def stow(self) -> None:
        for index, storage in enumerate(self._storages):
            if index not in self._copies:
                self._copies[index] = _as_bytes(storage).to("cpu", copy=True)
            storage.resize_(0)

    def fetch(self) -> None:
        for index, copy in list(self._copies.items()):
            storage = self._storages[index]
            storage.resize_(len(copy))
            _as_bytes(storage).copy_(copy)
            del self._copies[index]


def _as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
