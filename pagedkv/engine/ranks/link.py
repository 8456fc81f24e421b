"""Messages between rank 0 and the others. They never touch a GPU."""

import pickle
import struct
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist

from pagedkv.engine.ranks import gloo
from pagedkv.engine.ranks.place import Place
from pagedkv.errors import RankLostError

FRAME_BYTES = 4096  # a receiver must know the size, and a step of decodes fits into this
POLL_SECONDS = 0.02
_LENGTH = struct.Struct("<Q")


class Link:
    def __init__(self, store: dist.Store, place: Place) -> None:
        self._group: Any = gloo.connect(dist.PrefixStore("link", store), place)

    def send(self, message: Any, ranks: Iterable[int]) -> None:
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        data = _tensor(bytearray((_LENGTH.pack(len(body)) + body).ljust(FRAME_BYTES)))
        frames = [each for each in data.tensor_split([FRAME_BYTES]) if len(each)]
        try:
            works = [self._group.send([frame], rank, 0) for rank in ranks for frame in frames]
            for work in works:
                work.wait(gloo.NEVER)
        except RuntimeError as error:
            raise RankLostError("a rank has closed its connection") from error

    def receive(self, rank: int) -> Any:
        data = self._read(rank, FRAME_BYTES)
        [length] = _LENGTH.unpack_from(data)
        rest = _LENGTH.size + length - FRAME_BYTES
        return pickle.loads((data + self._read(rank, rest) if rest > 0 else data)[_LENGTH.size :])

    def sever(self) -> None:
        gloo.sever(self._group)

    def _read(self, rank: int, size: int) -> bytearray:
        data = bytearray(size)
        try:
            self._group.recv([_tensor(data)], rank, 0).wait(gloo.NEVER)
        except RuntimeError as error:
            raise RankLostError(f"rank {rank} has ended, or cannot be reached") from error
        return data


def meet(
    store: dist.Store, place: Place, name: str, value: Any, check: Callable[[], None]
) -> list[Any]:
    """Every rank's `value`, once all have come this far. `check` may end the wait by raising."""
    keys = [f"{name}/{rank}" for rank in range(place.size)]
    store.set(keys[place.rank], pickle.dumps(value))  # type: ignore[arg-type]
    while not store.check(keys):
        try:
            check()
        except RankLostError:
            if not store.check(keys):  # a rank that came, and failed since, is for later
                raise
        time.sleep(POLL_SECONDS)
    return [pickle.loads(store.get(key)) for key in keys]


def _tensor(data: bytearray) -> torch.Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)
