"""Which layers form a group, and where each lies in a block.

All blocks have one size, so that every group can draw on one pool. A block holds `block_size`
tokens of all the layers of whichever group has it now::

    as a block of group 0   | layer 5: K  V | layer 11: K  V |
    as a block of group 1   | 0: K V | 1: K V | 2: K V |  unused |
    as part of a snapshot   | bytes of a recurrent state     |
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from pagedkv.cache.retention import ChunkedWindow, Full, Recurrent, Retention, SlidingWindow
from pagedkv.engine.limits import Limits
from pagedkv.engine.model.specs import KVSpec, LayerSpec, StateSpec

ALIGNMENT = 128  # bytes, of each tensor in a block
GROUP_COST = 0.01  # each has a table to keep and gather, which is worth this share of the pool
SNAPSHOT_BLOCKS = 8  # where no attention layer sets the size of a block

_Sizes = dict[int, int]  # bytes in a block, by layer


class Place(NamedTuple):
    """Where a layer's K and V are."""

    group: int
    offset: int  # in a block, in bytes


class Layout:
    """The groups of a model's layers. Those with block tables come first."""

    def __init__(self, specs: Sequence[LayerSpec], limits: Limits, kv_dtype: torch.dtype) -> None:
        self.specs = specs
        self.block_size = limits.block_size
        self.kv_dtype = kv_dtype
        self.attention = {i: spec for i, spec in enumerate(specs) if isinstance(spec, KVSpec)}
        self.states = {i: spec for i, spec in enumerate(specs) if isinstance(spec, StateSpec)}
        self.groups: list[Retention] = []
        self.places: dict[int, Place] = {}

        state_bytes = sum(spec.nbytes for spec in self.states.values())
        kinds = self._sort_layers(limits.max_model_len)
        if kinds:
            self.block_bytes = _choose_block_bytes(kinds, limits.max_model_len)
        else:  # a sequence needs a table all the same
            self.block_bytes = aligned(-(-state_bytes // SNAPSHOT_BLOCKS))
            self.groups.append(SlidingWindow(1))
        for retention, sizes in kinds.items():
            for offsets in _pack(sizes, self.block_bytes):
                self.places |= {i: Place(len(self.groups), at) for i, at in offsets.items()}
                self.groups.append(retention)
        self.num_tables = len(self.groups)
        self.snapshot_blocks = -(-state_bytes // self.block_bytes)
        if self.states:
            self.groups.append(Recurrent(self.snapshot_blocks))

        stored = {(spec.stored, spec.value_dim) for spec in self.attention.values()}
        self.is_uniform = len(self.groups) == len(stored) == 1
        """Whether a block always holds the same layers, all alike. They then need no padding."""
        if self.is_uniform:
            self.block_bytes = len(self.places) * sum(self.tensor_bytes(self.attention[0]))

    def owner(self, layer: int) -> int:
        """The layer that writes the K and V which `layer` reads."""
        shares = self.attention[layer].shares
        return layer if shares is None else shares

    def tensor_bytes(self, spec: KVSpec) -> list[int]:
        """What a layer's K and V each take of a block."""
        size = self.block_size * self.kv_dtype.itemsize
        return [size * heads * dim for heads, dim in spec.stored]

    def _sort_layers(self, max_model_len: int) -> dict[Retention, _Sizes]:
        readers: dict[int, list[KVSpec]] = {}
        for layer, spec in self.attention.items():
            readers.setdefault(self.owner(layer), []).append(spec)
        kinds: dict[Retention, _Sizes] = {}
        for layer, specs in readers.items():
            sizes = kinds.setdefault(_retention(specs, max_model_len), {})
            sizes[layer] = sum(map(aligned, self.tensor_bytes(specs[0])))
        return kinds


def aligned(num_bytes: int) -> int:
    return -(-num_bytes // ALIGNMENT) * ALIGNMENT


def _retention(readers: list[KVSpec], max_model_len: int) -> Retention:
    """A rule that keeps what all the readers of some K and V need."""
    widest = max(spec.window or spec.chunk or max_model_len for spec in readers)
    if widest >= max_model_len:
        return Full()
    is_chunked = all(spec.chunk == widest for spec in readers)
    return ChunkedWindow(widest) if is_chunked else SlidingWindow(widest)


def _choose_block_bytes(kinds: dict[Retention, _Sizes], max_model_len: int) -> int:
    """The size that wastes little of a short or a long sequence's blocks, in few groups."""
    used = [sum(sizes.values()) for sizes in kinds.values()]
    short = [1] * len(kinds)
    long = [max_model_len if kind.span is None else kind.span + 1 for kind in kinds]

    def cost(block_bytes: int) -> float:
        counts = [len(_pack(sizes, block_bytes)) for sizes in kinds.values()]
        taken = max(block_bytes * _dot(counts, kept) / _dot(used, kept) for kept in (short, long))
        return taken + GROUP_COST * sum(counts)

    layers = [size for sizes in kinds.values() for size in sizes.values()]
    multiples = {size * (n + 1) for size in set(layers) for n in range(layers.count(size))}
    return min(sorted(size for size in {*used, *multiples} if size >= max(layers)), key=cost)


def _dot(left: list[int], right: list[int]) -> int:
    return sum(a * b for a, b in zip(left, right, strict=True))


def _pack(sizes: _Sizes, block_bytes: int) -> list[dict[int, int]]:
    """For each group, the offsets of its layers. The largest go first, wherever they fit."""
    groups: list[dict[int, int]] = []
    ends: list[int] = []
    for layer, size in sorted(sizes.items(), key=lambda item: -item[1]):
        group = next((i for i, end in enumerate(ends) if end + size <= block_bytes), len(ends))
        if group == len(ends):
            groups.append({})
            ends.append(0)
        groups[group][layer] = ends[group]
        ends[group] += size
    return groups
