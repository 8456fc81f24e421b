"""The running state of recurrent and convolution layers: a slot a row, and one for padding."""

import torch
from torch import Tensor

from pagedkv.cache.storage import allocate
from pagedkv.engine.blocks import Blocks, MixedBlocks
from pagedkv.engine.inputs import ModelInputs
from pagedkv.engine.layout import Layout
from pagedkv.scheduler import Snapshot, Step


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
        # The widest elements first, so that each store's part of a snapshot is aligned.
        for (dtype, shape), names in sorted(tensors.items(), key=lambda item: -item[0][0].itemsize):
            self._stores += allocate(what, [(len(names), num_rows + 1, *shape)], dtype, device)
            views |= {name: self._stores[-1][index] for index, name in enumerate(names)}
        self.layers = {
            layer: tuple(views[layer, index] for index in range(len(spec.shapes)))
            for layer, spec in layout.states.items()
        }

        # A snapshot passes through here, between the stores and blocks that lie anywhere.
        shape = layout.snapshot_blocks, layout.block_bytes
        (self._staging,) = allocate(what, [shape], torch.uint8, device)
        self._staged = self._split(self._staging)
        self._names = list(views)

    def unpack(self, snapshot: Tensor) -> dict[tuple[int, int], Tensor]:
        """Views of a snapshot's bytes, by layer and by the index of the shape in its spec."""
        states = (state for part in self._split(snapshot) for state in part)
        return dict(zip(self._names, states, strict=True))

    def indices(self, batch: ModelInputs) -> Tensor:
        """The slot of each entry. A CUDA graph can capture this."""
        return batch.rows.long().masked_fill_(batch.seq_lens == 0, self._padding_slot)

    def restore(self, step: Step, pool: Blocks) -> None:
        """Give each admitted row its snapshot from `pool`, or zeros."""
        assert isinstance(pool, MixedBlocks)
        for snapshot in step.loads:
            torch.index_select(pool.data, 0, self._upload(snapshot), out=self._staging)
            for store, staged in zip(self._stores, self._staged, strict=True):
                store[:, snapshot.row].copy_(staged)
        for admission in step.admissions:
            if not admission.num_cached_tokens:
                for store in self._stores:
                    store[:, admission.row].zero_()

    def save(self, step: Step, pool: Blocks) -> None:
        assert isinstance(pool, MixedBlocks)
        for snapshot in step.saves:
            for store, staged in zip(self._stores, self._staged, strict=True):
                staged.copy_(store[:, snapshot.row])
            pool.data.index_copy_(0, self._upload(snapshot), self._staging)

    def _split(self, snapshot: Tensor) -> list[Tensor]:
        """The part of each store."""
        parts, rest = [], snapshot.view(-1)
        for store in self._stores:
            state = store[:, 0]
            parts.append(rest[: state.nbytes].view(state.dtype).view(state.shape))
            rest = rest[state.nbytes :]
        return parts

    def _upload(self, snapshot: Snapshot) -> Tensor:
        device = self._staging.device
        blocks = torch.tensor(snapshot.blocks, device="cpu", pin_memory=device.type == "cuda")
        return blocks.to(device, non_blocking=True)
