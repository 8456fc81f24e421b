"""Any model that is written in torch: each operation is harmless, replaced, or refused by name."""

import traceback
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from pagedkv.engine.deterministic.check import refuse
from pagedkv.engine.deterministic.operations import REPLACEMENTS, one_by_one
from pagedkv.engine.layers import Rope
from pagedkv.engine.layers.reference import rotate
from pagedkv.engine.model import Attend, Model


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These move, choose or make values, and round nothing but a change of type.
_MOVES = _names(
    """_local_scalar_dense _to_copy _unsafe_view all amax amin any arange argmax argmin cat clone
    constant_pad_nd copy embedding empty empty_like eye fill flip full full_like gather index
    index_copy index_select lift_fresh_copy masked_fill max min new_empty new_full new_ones
    new_zeros nonzero ones ones_like repeat repeat_interleave roll scalar_tensor sort stack tril
    triu unsafe_split where zero zeros zeros_like"""
)
# These round once, or are one routine for all elements. A CPU computes other pointwise functions
# by one routine for whole vectors, and by another for the elements that are left over.
_ALIKE_ON_A_CPU = _names(
    "abs add clamp clamp_max clamp_min cos eq exp ge gt le lt maximum minimum mul ne neg sin sub"
)
_ALSO_POINTWISE = _names("complex floor_divide gelu polar silu")  # some releases do not tag them


class Guard(TorchDispatchMode):
    """While it is active, no result for a row depends on how many rows there are."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would take seconds to import

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__ if func.namespace == "aten" else str(func)
        plain_name, tensors = name.removesuffix("_"), _tensors((*args, *kwargs.values()))
        if name in REPLACEMENTS and tensors[0].is_floating_point() and "out" not in kwargs:
            return REPLACEMENTS[name](*args, **kwargs)
        with self:
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        is_view = func.is_view or torch.Tag.inplace_view in func.tags
        if is_view or plain_name in _MOVES or _writes_in_order(plain_name, args, kwargs):
            return func(*args, **kwargs)
        is_pointwise = torch.Tag.pointwise in func.tags or plain_name in _ALSO_POINTWISE
        is_complex = any(x.is_complex() for x in tensors)
        rounds = is_complex or any(x.is_floating_point() for x in tensors)
        if torch.Tag.nondeterministic_seeded in func.tags or (rounds and not is_pointwise):
            refuse(f"{_caller()} calls {func}, whose results may depend on the rest of a batch")
        is_alike = plain_name in _ALIKE_ON_A_CPU and not is_complex and "alpha" not in kwargs
        if is_pointwise and not is_alike and not any(x.is_cuda for x in tensors):
            return one_by_one(func, args, kwargs)
        return func(*args, **kwargs)


class Guarded:
    """A `Model` that runs another under a `Guard`."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def forward(self, token_ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        unguarded: Any = _Unguarded(attend)
        with Guard():
            return self._model.forward(token_ids, positions, unguarded)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        with Guard():
            return self._model.compute_logits(hidden)


class _Unguarded:
    """An `Attend` that steps outside the guard, since attention has its own fixed order."""

    def __init__(self, attend: Attend) -> None:
        self._attend = attend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._attend, name)

    def __call__(self, layer: int, q: Tensor, k: Any, v: Any, **options: Any) -> Tensor:
        if not q.is_cuda and k is not None and isinstance(rope := options.get("rope"), Rope):
            del options["rope"]  # on a CPU it is plain torch, and so belongs under the guard
            angles = rope.cos[:, None], rope.sin[:, None]
            q = rotate(q, *angles, rope.q_norm).to(q.dtype)
            k = rotate(k, *angles, rope.k_norm).to(k.dtype)
        with _disable_current_modes():
            # Equal strides for one token and for many, and so the same attention kernel
            q = q.clone(memory_format=torch.contiguous_format)
            return self._attend(layer, q, k, v, **options)


def _writes_in_order(name: str, args: Any, kwargs: Any) -> bool:
    """Writes by index. Those that add do so one after another only on a CPU."""
    if name == "index_put":
        return not any((*args[3:], kwargs.get("accumulate"))) or not args[0].is_cuda
    if name == "scatter":
        return "reduce" not in kwargs
    return name == "index_add" and not args[0].is_cuda


def _tensors(values: Any) -> list[Tensor]:
    nested = (value if isinstance(value, list | tuple) else (value,) for value in values)
    return [each for values in nested for each in values if isinstance(each, Tensor)]


def _caller() -> str:
    """The innermost layer that is running."""
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    return next(
        (type(each).__name__ for each in owners if isinstance(each, nn.Module)), "the model"
    )
