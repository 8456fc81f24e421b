"""Between a prefix's blocks in the pool and a file's tensors, which go by layer and by token.

So a file depends on no block size, and holds none of a block's unused bytes, which were another
request's.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pagedkv.cache.checks import as_ids
from pagedkv.cache.keyed import KeyedPool
from pagedkv.cache.prefix import KEY_BYTES, Prefix
from pagedkv.engine.kv.files import SavedKV
from pagedkv.engine.kv.identity import Identity
from pagedkv.engine.runner import Runner
from pagedkv.errors import KVFileError, OutOfBlocksError


class _Cache(NamedTuple):
    """A layer's K or its V in the pool."""

    name: str
    tag: bytes
    tensor: Tensor


def read_pool(runner: Runner, pool: KeyedPool, prefix: Prefix, identity: Identity) -> SavedKV:
    """All whole blocks of `prefix` must be cached."""
    size, cached = prefix.block_size, pool.cached
    counts = [count for count in pool.whole_lengths(prefix) if pool.has(prefix, count)]
    columns = _keys_for(pool, prefix, counts)
    length = size * max(counts, default=0)
    with runner.on_device():
        tensors = {"token_ids": _integers(prefix.tokens[:length].tolist())}
        for name, tag, cache in _caches(runner, pool):
            blocks = [cached[key] for key in _by_column(columns, tag)]
            tensors[name] = _gather(cache, blocks).flatten(0, 1)
        if runner.states is not None and counts:
            tensors["state_lengths"] = _integers([count * size for count in counts])
            states = []
            for count in counts:
                blocks = [cached[key] for key in _snapshot_keys(pool, prefix, count)]
                states.append(runner.states.unpack(_gather(runner.blocks.stores[0][0], blocks)))
            for layer, index in states[0]:
                stack = torch.stack([each[layer, index] for each in states])
                tensors[_state_name(layer, index)] = stack
    return SavedKV(identity, prefix.chain[0], tensors)


class Arrival:
    """A file that is known to fit the model and the pool. Nothing has changed until `write`."""

    def __init__(self, runner: Runner, pool: KeyedPool, saved: SavedKV) -> None:
        self._runner, self._pool, self._saved = runner, pool, saved
        token_ids, size = self._tensor("token_ids", torch.int64, ()), pool.tables.block_size
        if (token_ids < 0).any():
            raise KVFileError(f"{saved.source} is damaged: it has a negative token id")
        self._length = len(token_ids)
        self._prefix = prefix = Prefix(as_ids("token_ids", token_ids), size, [saved.root])
        self._caches = list(_caches(runner, pool))
        for name, _, cache in self._caches:
            self._tensor(name, cache.dtype, cache.shape[2:])
        self._state_lengths: list[int] = []
        if runner.states is not None and self._length:
            self._state_lengths = self._tensor("state_lengths", torch.int64, ()).tolist()
            for layer, spec in runner.layout.states.items():
                for index, kind in enumerate(zip(spec.dtypes, spec.shapes, strict=True)):
                    self._tensor(_state_name(layer, index), *kind, len(self._state_lengths))

        wanted = pool.whole_lengths(prefix)
        self._counts = list(filter(self._covers, wanted))
        if wanted and not self._counts:
            raise KVFileError(
                f"{saved.source} lacks the window or the recurrent state that a hit needs with "
                f"block_size {size}: export it from an engine of that block size"
            )
        self.num_tokens = size * max(self._counts, default=0)
        self._columns = _keys_for(pool, prefix, self._counts)
        if (needed := pool.num_blocks_needed(self._columns)) > pool.tables.num_free_blocks:
            raise OutOfBlocksError(
                f"{saved.source} needs {needed:,} blocks, but {pool.tables.num_free_blocks:,} of "
                f"{pool.tables.num_blocks:,} are free"
            )

    def write(self, protect: Callable[[], None]) -> None:
        """`protect` is called between taking blocks and writing them."""
        runner, pool = self._runner, self._pool
        fresh = pool.hold(self, self._columns)
        assert fresh is not None
        protect()
        with runner.on_device():
            for cache in self._caches:
                self._write_layer(cache, fresh)
            for count in self._counts:
                self._write_snapshot(count, fresh)
        runner.synchronize()
        for key, block in fresh.items():
            pool.publish(key, block, self._columns[key])
        pool.let_go(self)

    def _tensor(
        self, name: str, dtype: torch.dtype, shape: Sequence[int], length: int | None = None
    ) -> Tensor:
        tensor = self._saved.tensors.get(name)
        if (
            tensor is None
            or (tensor.dtype, tensor.ndim, *tensor.shape[1:]) != (dtype, 1 + len(shape), *shape)
            or length not in (None, len(tensor))
        ):
            raise KVFileError(
                f"{self._saved.source} is damaged: {name} is missing, or has another shape or dtype"
            )
        return tensor

    def _start_of(self, name: str) -> int:
        """A tensor has the last tokens, since a window needs no others."""
        return self._length - len(self._saved.tensors[name])

    def _covers(self, count: int) -> bool:
        size, columns = self._prefix.block_size, self._pool.groups.keys_for(self._prefix, count)
        if self._runner.states is not None and count * size not in self._state_lengths:
            return False
        firsts = {key[KEY_BYTES:]: column for key, column in reversed(columns.items())}
        return all(0 <= self._start_of(name) <= firsts[tag] * size for name, tag, _ in self._caches)

    def _write_layer(self, cache: _Cache, fresh: dict[bytes, int]) -> None:
        size, start = self._prefix.block_size, self._start_of(cache.name)
        if keys := [key for key in _by_column(self._columns, cache.tag) if key in fresh]:
            tokens = self._saved.tensors[cache.name].view(torch.uint8)
            firsts = (self._columns[key] * size - start for key in keys)
            values = torch.stack([tokens[first : first + size] for first in firsts])
            _scatter(cache.tensor, [fresh[key] for key in keys], values)

    def _write_snapshot(self, count: int, fresh: dict[bytes, int]) -> None:
        runner, layout = self._runner, self._runner.layout
        if runner.states is None:
            return
        which = self._state_lengths.index(count * self._prefix.block_size)
        data = torch.zeros(layout.snapshot_blocks, layout.block_bytes, dtype=torch.uint8)
        for (layer, index), state in runner.states.unpack(data).items():
            state.copy_(self._saved.tensors[_state_name(layer, index)][which])
        for key, part in zip(_snapshot_keys(self._pool, self._prefix, count), data, strict=True):
            if key in fresh:
                runner.blocks.stores[0][0, fresh[key]].copy_(part)


def _caches(runner: Runner, pool: KeyedPool) -> Iterator[_Cache]:
    layout = runner.layout
    for layer, place in layout.places.items():
        kinds = ("key",) if layout.attention[layer].latent else ("key", "value")
        for kind, tensor in zip(kinds, runner.blocks.layers[layer], strict=False):
            yield _Cache(f"layers.{layer}.{kind}", pool.groups.table_tags[place.group], tensor)


def _keys_for(pool: KeyedPool, prefix: Prefix, counts: list[int]) -> dict[bytes, int]:
    return {key: at for count in counts for key, at in pool.groups.keys_for(prefix, count).items()}


def _by_column(columns: dict[bytes, int], tag: bytes) -> list[bytes]:
    return sorted((key for key in columns if key[KEY_BYTES:] == tag), key=columns.__getitem__)


def _snapshot_keys(pool: KeyedPool, prefix: Prefix, count: int) -> list[bytes]:
    return [prefix.key(count - 1) + tag for tag in pool.groups.snapshot_tags]


def _state_name(layer: int, index: int) -> str:
    return f"layers.{layer}.state.{index}"


def _integers(values: list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device="cpu")


def _gather(cache: Tensor, blocks: list[int]) -> Tensor:
    """As bytes, since not every operator takes fp8."""
    index = _integers(blocks).to(cache.device)
    return cache.view(torch.uint8).index_select(0, index).view(cache.dtype).cpu()


def _scatter(cache: Tensor, blocks: list[int], values: Tensor) -> None:
    index = _integers(blocks).to(cache.device)
    cache.view(torch.uint8).index_copy_(0, index, values.to(cache.device))
