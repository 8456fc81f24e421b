"""The weights that pagedkv's `load_format="dummy"` draws, so that another engine can have them."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from pagedkv.engine.model.checkpoint import Checkpoint
from pagedkv.engine.model.config import read_config
from pagedkv.engine.model.storage import Storage
from pagedkv.engine.model.weights import Layout


def weights(folder: Path, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    """In bfloat16, under a checkpoint's names, one at a time."""
    config = read_config(Checkpoint(str(folder), revision=None).config())
    storage = Storage(torch.device("meta"), torch.bfloat16)
    Layout(config, storage)
    generator = torch.Generator(device).manual_seed(0)
    for name, part in storage.parts.items():
        values = torch.ones(part.shape, device=device, dtype=torch.float32)
        if not name.endswith("norm.weight"):
            values.normal_(std=part.shape[-1] ** -0.5, generator=generator)
        yield name, values.to(part.dtype)
