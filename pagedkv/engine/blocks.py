"""The pool's memory, and each attention layer's view of it."""

from collections.abc import Iterable

import torch
from torch import Tensor

from pagedkv.cache.storage import KVCache, allocate
from pagedkv.engine.layout import Layout, aligned


class UniformBlocks:
    """For layers that are all alike: each has contiguous tensors of its own."""

    def __init__(self, layout: Layout, num_blocks: int, device: torch.device) -> None:
        spec = layout.attention[0]
        cache = KVCache(
            len(layout.places),
            num_blocks,
            layout.block_size,
            spec.num_kv_heads,
            spec.head_dim,
            v_head_dim=spec.value_dim,
            mla=spec.latent,
            dtype=layout.kv_dtype,
            device=device,
        )
        self.nbytes = cache.nbytes
        self.stores = cache._as_bytes()
        """Each is [pieces, num_blocks, bytes], and a block is its pieces of them all."""
        self.layers = {layer: cache.layer(index) for index, layer in enumerate(layout.places)}
        self.copy_blocks = cache.copy_blocks


class MixedBlocks:
    """For any layers: a block is a row of bytes, over which the groups' views overlap."""

    def __init__(self, layout: Layout, num_blocks: int, device: torch.device) -> None:
        what = f"a KV cache with num_blocks={num_blocks:,}"
        (self.data,) = allocate(what, [(num_blocks, layout.block_bytes)], torch.uint8, device)
        self.nbytes = self.data.nbytes
        self.stores = [self.data[None]]
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}
        for layer, (_, offset) in layout.places.items():
            spec, views = layout.attention[layer], []
            for shape, size in zip(spec.stored, layout.tensor_bytes(spec), strict=True):
                flat = self.data[:, offset : offset + size].view(layout.kv_dtype)
                views.append(flat.unflatten(1, (layout.block_size, *shape)))
                offset += aligned(size)
            self.layers[layer] = views[0], views[-1][..., : spec.value_dim]

    def copy_blocks(self, copies: Iterable[tuple[int, int]]) -> None:
        for source, destination in copies:
            self.data[destination].copy_(self.data[source])


Blocks = UniformBlocks | MixedBlocks


def make_blocks(layout: Layout, num_blocks: int, device: torch.device) -> Blocks:
    return (UniformBlocks if layout.is_uniform else MixedBlocks)(layout, num_blocks, device)
