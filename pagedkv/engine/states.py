"""The running state of recurrent and convolution layers: a slot a row, and one for padding."""

from collections.abc import Iterable

import torch
from torch import Tensor

from pagedkv.cache.storage import allocate
from pagedkv.engine.inputs import ModelInputs
from pagedkv.engine.layout import Layout


class RowStates:
    """Tensors of one shape and dtype lie in one store, so that few calls zero or copy a row."""

    def __init__(self, layout: Layout, num_rows: int, device: torch.device) -> None:
        self._padding_slot = num_rows
        tensors: dict[tuple[torch.dtype, tuple[int, ...]], list[tuple[int, int]]] = {}
        for layer, spec in layout.states.items():
            for index, kind in enumerate(zip(spec.dtypes, spec.shapes, strict=True)):
                tensors.setdefault(kind, []).append((layer, index))

        what = f"the recurrent state of max_num_seqs={num_rows:,} sequences"
        self._stores: list[Tensor] = []  # each [tensors, slots, *shape]
        views: dict[tuple[int, int], Tensor] = {}
        for (dtype, shape), names in tensors.items():
            self._stores += allocate(what, [(len(names), num_rows + 1, *shape)], dtype, device)
            views |= {name: self._stores[-1][index] for index, name in enumerate(names)}
        self.layers = {
            layer: tuple(views[layer, index] for index in range(len(spec.shapes)))
            for layer, spec in layout.states.items()
        }

    def indices(self, batch: ModelInputs) -> Tensor:
        """The slot of each entry. A CUDA graph can capture this."""
        return batch.rows.long().masked_fill_(batch.seq_lens == 0, self._padding_slot)

    def zero(self, rows: Iterable[int]) -> None:
        for row in rows:
            for store in self._stores:
                store[:, row].zero_()
