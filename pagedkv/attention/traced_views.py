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


def has_moved(tensor: Tensor) -> bool:
    """Whether a change earlier in the graph gave its base a layout that Inductor may undo."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # imports sympy

    base: Any = _base(tensor)
    if base is tensor:
        return False
    before, after = ((x.storage_offset(), *x.stride()) for x in (base, base.from_functional()))
    return not all(statically_known_true(a == b) for a, b in zip(before, after, strict=True))


def describe(tensor: Tensor) -> tuple[Tensor, list[Any]]:
    """Its base, and if it is a view, the bytes from the base's start, its sizes and its strides."""
    if (base := _base(tensor)) is tensor:
        return tensor, []
    offset, strides = _offset_bytes(tensor) - _offset_bytes(base), tensor.stride()
    if _was_changed(base):  # Inductor would read symbols from a buffer that it lays out as it likes
        offset, strides = int(offset), tuple(map(int, strides))
    return base, [offset, *tensor.shape, *strides]


def rebuild(base: Tensor, place: list[int], dtype: torch.dtype) -> Tensor:
    if not place:
        return base
    offset, ndim = (_offset_bytes(base) + place[0]) // dtype.itemsize, len(place) // 2
    sizes, strides = place[1 : 1 + ndim], place[1 + ndim :]
    return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), offset, sizes, strides)


def _base(tensor: Tensor) -> Tensor:
    """The tensor itself, unless it is a view that was made in the graph."""
    if not isinstance(tensor, FunctionalTensor):
        return tensor
    base = tensor._inference_mode_base if torch.is_inference_mode_enabled() else tensor._base
    return tensor if base is None else base


def _was_changed(base: Any) -> bool:
    return torch._functionalize_has_data_mutation(base.elem)  # type: ignore[attr-defined]


def _offset_bytes(tensor: Tensor) -> Any:
    return tensor.storage_offset() * tensor.itemsize
