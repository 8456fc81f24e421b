"""Views that were made inside a traced graph, and that a custom op is to write to.

Inductor rebuilds such a view for the op, and can get its storage offset wrong: it reads one that it
has to compute as 0, and in torch 2.11 it counts an input's own offset twice. So an op takes the
view's base, and rebuilds the view itself.
"""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor


def may_be_misplaced(tensor: Tensor) -> bool:
    offset = tensor.storage_offset()
    return _base(tensor) is not tensor and (isinstance(offset, torch.SymInt) or offset > 0)


def describe(tensor: Tensor) -> tuple[Tensor, list[Any]]:
    """Its base, and its place: the bytes from the base's start, then the sizes and strides."""
    base = _base(tensor)
    # A write earlier in the graph gives the base another layout, which only its value shows.
    view, start = (
        x.from_functional() if isinstance(x, FunctionalTensor) else x for x in (tensor, base)
    )
    return base, [_offset_bytes(view) - _offset_bytes(start), *view.shape, *view.stride()]


def rebuild(base: Tensor, place: list[int], dtype: torch.dtype) -> Tensor:
    offset, ndim = (_offset_bytes(base) + place[0]) // dtype.itemsize, len(place) // 2
    sizes, strides = place[1 : 1 + ndim], place[1 + ndim :]
    return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), offset, sizes, strides)


def _base(tensor: Tensor) -> Tensor:
    """The tensor itself, unless it is a view that was made in the graph."""
    if not isinstance(tensor, FunctionalTensor):
        return tensor
    base = tensor._inference_mode_base if torch.is_inference_mode_enabled() else tensor._base
    return tensor if base is None else base


def _offset_bytes(tensor: Tensor) -> Any:
    return tensor.storage_offset() * tensor.itemsize
