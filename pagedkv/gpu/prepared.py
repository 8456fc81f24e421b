"""Decide a call once, and from then on only launch it.

Checking arguments, choosing tiles and finding compiled kernels all depend only on a call's
signature: its options, and its tensors' shapes, strides, types, devices and alignment. The layers
of a model share one. So the second call with a signature is recorded, and later ones repeat its
launches with other addresses.
"""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from pagedkv.gpu import runtime
from pagedkv.gpu.recording import PreparedCall, Recording

ALIGNMENT = 16  # bytes; Triton compiles apart for pointers that have it
MAX_SIGNATURES = 1024

_PLAIN = frozenset((type(None), bool, int, float, str))
_TENSORS = (Tensor, torch.nn.Parameter)
_SEEN_ONCE, _NOT_REPEATABLE = object(), object()


class _Thread(threading.local):
    """A thread's id is given out again, to a thread that has no CUDA context yet."""

    def __init__(self) -> None:
        self.identity = object()


_thread = _Thread()
_calls: dict[Hashable, Any] = {}

P = ParamSpec("P")
R = TypeVar("R")


class BufferOwner:
    """An argument with device buffers of its own, which kernels use."""

    @property
    def _state(self) -> Hashable:
        """Equal only while a call would decide the same, and use the same buffers."""
        raise NotImplementedError

    @property
    def _buffers(self) -> Sequence[Tensor]:
        raise NotImplementedError


def prepared(function: Callable[P, R]) -> Callable[P, R]:
    """For a function whose first argument is a tensor, and which keeps no state of its own."""

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        values = (*args, *kwargs.values())
        if not values or not _is_on_current_gpu(values[0]) or runtime.is_recording():
            return function(*args, **kwargs)
        tensors: list[Tensor] = []
        addresses: list[int] = []
        # Each thread has its own calls, since a launch fills in their addresses.
        key = [function, _thread.identity, torch.is_grad_enabled(), *kwargs]
        if not _describe(values, key, tensors, addresses):
            return function(*args, **kwargs)
        signature = tuple(key)
        known = _calls.get(signature)
        if type(known) is PreparedCall:
            return known(tensors, addresses)
        if known is not _SEEN_ONCE:
            result = function(*args, **kwargs)
            if known is None:
                if len(_calls) >= MAX_SIGNATURES:
                    forget()
                _calls[signature] = _SEEN_ONCE
            return result
        with Recording() as recording:
            result = function(*args, **kwargs)
        kept = [b for value in values if isinstance(value, BufferOwner) for b in value._buffers]
        _calls[signature] = recording.prepare(tensors, kept, result) or _NOT_REPEATABLE
        return result

    # torch.compile limits how often it compiles one code object, so each function gets its own.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return functools.wraps(function)(call)


def forget() -> None:
    """Make every call decide again, after a change to something that no argument shows."""
    _calls.clear()


def _is_on_current_gpu(value: Any) -> bool:
    is_on_gpu = type(value) is Tensor and value.is_cuda
    return is_on_gpu and value.get_device() == torch.cuda.current_device()


def _describe(
    values: Sequence[Any], key: list[Any], tensors: list[Tensor], addresses: list[int]
) -> bool:
    """Extend the three lists, unless a value could change without the key showing it."""
    for value in values:
        kind = type(value)
        if kind in _PLAIN:
            key += kind, value  # 1, 1.0 and True are equal, but not equally valid
        elif kind in _TENSORS:
            address = value.data_ptr()
            tensors.append(value)
            addresses.append(address)
            alias = addresses.index(address)  # tells, for one, whether V is a view of K
            layout = value.shape, value.stride(), value.dtype, value.device
            key += kind, layout, value.requires_grad, address % ALIGNMENT, alias
        elif kind in (tuple, list) and _PLAIN.issuperset(kinds := tuple(map(type, value))):
            key += kind, kinds, *value
        elif isinstance(value, BufferOwner):
            key += kind, value._state
        else:
            return False
    return True
