"""The tensors that hold K and V."""

import math
from collections.abc import Iterable

import torch

from pagedkv.cache import host_memory
from pagedkv.cache.allocator import MAX_NUM_BLOCKS
from pagedkv.cache.checks import as_ids, as_integer
from pagedkv.errors import InvalidArgumentError

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn)
MLA_LATENT_DIM = 512


class CacheTooLargeError(InvalidArgumentError):
    """The device has too little memory for the cache."""


class KVCache:
    """K and V for every layer, each `[num_blocks, block_size, num_kv_heads, head size]`.

    It starts as zeros. With `mla`, only K is stored, and V is a view of its first `v_head_dim`
    channels (512 unless given). `dtype` and `device` default to torch's defaults.
    """

    def __init__(
        self,
        num_layers: int,
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_dim: int,
        *,
        v_head_dim: int | None = None,
        mla: bool = False,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        self.num_layers = as_integer("num_layers", num_layers, low=1)
        self.num_blocks = as_integer("num_blocks", num_blocks, low=1, high=MAX_NUM_BLOCKS)
        self.block_size = as_integer("block_size", block_size, low=1)
        self.num_kv_heads = as_integer("num_kv_heads", num_kv_heads, low=1)
        self.head_dim, self.v_head_dim = _head_dims(head_dim, v_head_dim, mla)
        self.dtype = _checked_dtype(dtype)
        layer = (self.num_blocks, self.block_size, self.num_kv_heads)
        if mla:  # a tensor a layer, as torch.compile fixes the offsets of overlapping views
            shapes: list[tuple[int, ...]] = [(*layer, self.head_dim)] * self.num_layers
        else:
            shapes = [(self.num_layers, *layer, dim) for dim in (self.head_dim, self.v_head_dim)]
        what = f"a KV cache with num_blocks={self.num_blocks:,}"
        self._stores = allocate(what, shapes, self.dtype, _checked_device(device))
        if mla:
            self._layers = [(keys, keys[..., : self.v_head_dim]) for keys in self._stores]
        else:
            keys, values = self._stores
            self._layers = [(keys[i], values[i]) for i in range(self.num_layers)]
        self.device = self._stores[0].device
        self.nbytes = sum(store.nbytes for store in self._stores)

    @staticmethod
    def bytes_per_block(
        num_layers: int,
        block_size: int,
        num_kv_heads: int,
        head_dim: int,
        *,
        v_head_dim: int | None = None,
        mla: bool = False,
        dtype: torch.dtype | None = None,
    ) -> int:
        """What one block costs over all layers. Divide a memory budget by it to size a pool."""
        head_dim, v_head_dim = _head_dims(head_dim, v_head_dim, mla)
        return (
            as_integer("num_layers", num_layers, low=1)
            * as_integer("block_size", block_size, low=1)
            * as_integer("num_kv_heads", num_kv_heads, low=1)
            * (head_dim if mla else head_dim + v_head_dim)
            * _checked_dtype(dtype).itemsize
        )

    def layer(self, i: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The `k_cache` and `v_cache` of layer `i`."""
        return self._layers[as_integer("layer", i, high=self.num_layers - 1)]

    def _as_bytes(self) -> list[torch.Tensor]:
        """All that it holds, as tensors [layers, num_blocks, bytes]."""
        stores = (store.flatten(-3).view(torch.uint8) for store in self._stores)
        return [store.view(-1, *store.shape[-2:]) for store in stores]

    def copy_blocks(self, copies: Iterable[tuple[int, int]]) -> None:
        """Copy (source, destination) blocks in every layer, in order, without a sync.

        One pair at a time, since a batched gather would need scratch memory that a full pool does
        not leave.
        """
        pairs = [as_ids("copies", pair) for pair in copies]
        for pair in pairs:
            if len(pair) != 2 or max(pair) >= self.num_blocks:
                raise InvalidArgumentError(
                    f"copies must be pairs of blocks below {self.num_blocks}, not {tuple(pair)}"
                )
        with torch.inference_mode():  # the tensors may have been made under it
            for source, destination in pairs:
                for store in self._stores:
                    store.select(-4, destination).copy_(store.select(-4, source))


def allocate(
    what: str, shapes: list[tuple[int, ...]], dtype: torch.dtype, device: torch.device
) -> list[torch.Tensor]:
    """Zeros of each shape, or a `CacheTooLargeError` that names `what`."""
    nbytes = sum(map(math.prod, shapes)) * dtype.itemsize
    message = (
        f"{what} takes {nbytes:,} bytes, which is more than device {str(device)!r} can allocate"
    )
    if nbytes >= (host_memory.most_bytes() if device.type == "cpu" else 2**63):
        raise CacheTooLargeError(message)
    try:
        return [torch.zeros(shape, dtype=dtype, device=device) for shape in shapes]
    except RuntimeError as error:  # the CPU's allocator has no narrower type
        if device.type != "cpu" and not isinstance(error, torch.OutOfMemoryError):
            raise
        raise CacheTooLargeError(message) from error


def _head_dims(head_dim: int, v_head_dim: int | None, mla: bool) -> tuple[int, int]:
    head_dim = as_integer("head_dim", head_dim, low=1)
    if v_head_dim is None:
        v_head_dim = MLA_LATENT_DIM if mla else head_dim
    return head_dim, as_integer("v_head_dim", v_head_dim, low=1, high=head_dim if mla else None)


def _checked_dtype(dtype: torch.dtype | None) -> torch.dtype:
    dtype = torch.get_default_dtype() if dtype is None else dtype
    if dtype not in DTYPES:
        raise InvalidArgumentError(f"dtype must be one of {DTYPES}, not {dtype!r}")
    return dtype


def _checked_device(device: torch.device | str | None) -> torch.device:
    try:
        return torch.get_default_device() if device is None else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InvalidArgumentError(f"device {device!r} is not a torch device") from error
