"""Copies between the pool and pinned host memory, on streams beside the steps'.

A block crosses the link in one piece, with all its layers, since small pieces are slow. Where the
layers lie apart in the pool, a kernel gathers them into a buffer first, or scatters them after::

    saves     | gather | to host   | gather | to host   |
    loads 0   | to device | scatter |        | to device | scatter |
    loads 1               | to device | scatter |        | to device |
"""

import contextlib
import math
import mmap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pagedkv.cache.tiers import Ticket
from pagedkv.errors import InvalidArgumentError

CHUNK_BYTES = 2**30  # of host memory that is pinned at once
_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


class _Events:
    """A `Ticket`. On a CPU it has none, since a copy there has ended when it returns."""

    def __init__(self, streams: Sequence[torch.cuda.Stream | None]) -> None:
        self.events = [stream.record_event() for stream in streams if stream is not None]

    def done(self) -> bool:
        return all(event.query() for event in self.events)

    def wait(self) -> None:
        for event in self.events:
            event.synchronize()


class _Part(NamedTuple):
    """One of the pool's stores, as rows. A strided view of it would be copied in many launches."""

    rows: Tensor
    by_block: Tensor
    """[num_blocks, pieces]: the rows of each block."""


class _Lane(NamedTuple):
    stream: torch.cuda.Stream | None
    buffer: Tensor
    """One block's bytes."""
    staged: list[Tensor]
    """The buffer, as the rows of each part."""


class TorchCopier:
    """The `Copier` of an engine. Its host memory outlasts the pool that it is attached to."""

    def __init__(self, num_slots: int, block_bytes: int, device: torch.device) -> None:
        self.num_slots, self.block_bytes, self._device = num_slots, block_bytes, device
        self._on_gpu = on_gpu = device.type == "cuda"
        # Urgent, so that their short kernels do not queue behind a step's long ones.
        self._streams = [
            torch.cuda.Stream(device, priority=-1) if on_gpu else None for _ in range(3)
        ]
        self._steps: torch.cuda.Stream | None = None
        self._parts: list[_Part] = []
        self._lanes: list[_Lane] = []
        self._chunk_slots = max(1, CHUNK_BYTES // block_bytes)
        self._chunks: list[Tensor] = []
        try:
            for start in range(0, num_slots, self._chunk_slots):
                self._add_chunk(min(self._chunk_slots, num_slots - start))
        except BaseException:
            self.close()
            raise

    @torch.inference_mode()
    def attach(self, stores: Sequence[Tensor], steps: torch.cuda.Stream | None) -> None:
        """`stores` are [pieces, num_blocks, bytes], and `steps` is the stream that uses them."""
        word, device = _WORDS[math.gcd(8, *(store.shape[2] for store in stores))], self._device
        self._steps, self._parts, self._lanes = steps, [], []
        for store in stores:
            rows = torch.arange(store.shape[0] * store.shape[1], device=device)
            index = rows.view(store.shape[:2]).T.contiguous()
            self._parts.append(_Part(store.flatten(0, 1).view(word), index))
        sizes = [store.shape[0] * store.shape[2] for store in stores]
        for stream in self._streams:
            buffer = torch.empty(self.block_bytes, dtype=torch.uint8, device=device)
            pieces = zip(buffer.split(sizes), stores, strict=True)
            staged = [piece.view(word).view(len(store), -1) for piece, store in pieces]
            self._lanes.append(_Lane(stream, buffer, staged))
            if stream is not None:
                stream.wait_stream(torch.cuda.current_stream(device))

    def detach(self) -> None:
        self.wait()
        self._parts, self._lanes = [], []

    def save(self, pairs: Sequence[tuple[int, int]]) -> Ticket:
        lane = self._lanes[0]
        with _on(lane.stream):
            for block, slot in pairs:
                for (rows, index), staged in zip(self._parts, lane.staged, strict=True):
                    torch.index_select(rows, 0, index[block], out=staged)
                self._slot(slot).copy_(lane.buffer, non_blocking=self._on_gpu)
        return _Events([lane.stream])

    def load(self, pairs: Sequence[tuple[int, int]]) -> Ticket:
        lanes = self._lanes[1:]
        for turn, lane in enumerate(lanes):
            if lane.stream is not None and self._steps is not None:
                lane.stream.wait_stream(self._steps)  # they may still use these blocks
            with _on(lane.stream):
                for block, slot in pairs[turn :: len(lanes)]:
                    lane.buffer.copy_(self._slot(slot), non_blocking=self._on_gpu)
                    for (rows, index), staged in zip(self._parts, lane.staged, strict=True):
                        rows.index_copy_(0, index[block], staged)
        return _Events([lane.stream for lane in lanes])

    def fence(self, ticket: Ticket) -> None:
        assert isinstance(ticket, _Events)
        if self._steps is not None:
            for event in ticket.events:
                self._steps.wait_event(event)

    def wait(self) -> None:
        for stream in self._streams:
            if stream is not None:
                stream.synchronize()

    def view(self, slot: int) -> memoryview:
        return self._slot(slot).numpy().data

    def close(self) -> None:
        self.detach()
        while self._chunks:
            chunk = self._chunks.pop()
            if self._on_gpu:
                torch.cuda.cudart().cudaHostUnregister(chunk.data_ptr())

    def _slot(self, slot: int) -> Tensor:
        return self._chunks[slot // self._chunk_slots][slot % self._chunk_slots]

    def _add_chunk(self, num_slots: int) -> None:
        """torch's own pinned memory is rounded up to a power of two, and is never given back."""
        num_bytes = num_slots * self.block_bytes
        memory = torch.empty(num_bytes + 2 * mmap.PAGESIZE, dtype=torch.uint8, device="cpu")
        start = -memory.data_ptr() % mmap.PAGESIZE  # so that no page is pinned twice
        chunk = memory[start : start + num_bytes].view(num_slots, self.block_bytes)
        if self._on_gpu:
            chunk.zero_()  # many threads fault the pages in sooner than the driver's one
            with torch.cuda.device(self._device):
                status = int(torch.cuda.cudart().cudaHostRegister(chunk.data_ptr(), num_bytes, 0))
            if status:
                raise InvalidArgumentError(
                    f"kv_offloading_size: CUDA could pin only {len(self._chunks)} GiB of host "
                    f"memory, and then gave error {status}"
                )
        self._chunks.append(chunk)


@contextlib.contextmanager
def _on(stream: torch.cuda.Stream | None) -> Iterator[None]:
    on_stream = contextlib.nullcontext() if stream is None else torch.cuda.stream(stream)
    with torch.inference_mode(), on_stream:
        yield
