"""A checkpoint as one rank sees it: narrower tensors, of which it reads no more than it has."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pagedkv.engine.layers.values import SCALE_BLOCK
from pagedkv.engine.model.fp8_storage import FP8_FORMAT, SQUARE, with_its_scales
from pagedkv.engine.model.settings import warn
from pagedkv.engine.model.storage import Stored
from pagedkv.engine.model.stored import StoredTensor
from pagedkv.engine.quantization.scales import dequantise
from pagedkv.engine.ranks.sharding.cuts import Cut


class _Piece(NamedTuple):
    """Stands in for a `StoredTensor`."""

    name: str
    path: Path
    format: str
    shape: list[int]
    read: Callable[[], Tensor]


def cut_checkpoint(stored: Stored, cuts: dict[str, Cut]) -> Stored:
    own: dict[str, Any] = dict(stored)
    for name, cut in cuts.items():
        tensor = stored[name]
        own[name] = _piece(tensor, cut)
        if tensor.format != FP8_FORMAT:
            continue
        scales = stored[with_its_scales(name, stored)[1]]
        if math.prod(scales.shape) == 1:
            continue
        if scales.shape in ([tensor.shape[0]], [tensor.shape[0], 1]):  # one for each row
            own[scales.name] = _piece(scales, cut) if cut.axis == 0 else scales
        elif cut.start % SCALE_BLOCK == cut.size % SCALE_BLOCK == 0:
            blocks = Cut(cut.axis, cut.start // SCALE_BLOCK, cut.size // SCALE_BLOCK)
            own[scales.name] = _piece(scales, blocks)
        else:
            own[name] = _dequantised(tensor, scales, cut)
            warn(
                "some fp8 weights are dequantised, since a rank's share of them ends inside a "
                f"block of {SCALE_BLOCK} that has one scale"
            )
    return own


def _piece(tensor: StoredTensor, cut: Cut) -> _Piece:
    def read() -> Tensor:
        return cut.of(tensor.read())  # which is mapped, so only the pages of the cut are read

    return _Piece(tensor.name, tensor.path, tensor.format, cut.shape(tensor.shape), read)


def _dequantised(tensor: StoredTensor, scales: StoredTensor, cut: Cut) -> _Piece:
    def read() -> Tensor:
        return cut.of(dequantise(tensor.read(), scales.read().to(torch.float32), SQUARE))

    return _Piece(tensor.name, tensor.path, "F32", cut.shape(tensor.shape), read)
