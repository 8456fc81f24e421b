"""Numbers and pairs, which flash-attn also takes from numpy and from tensors.

A valid Python value is returned at once. A tensor is read on the host, which syncs if it is on a
GPU.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pagedkv.attention import checks
from pagedkv.errors import InvalidArgumentError

Array = Tensor | np.ndarray[Any, Any]
Integer = int | np.integer[Any] | Array
Number = float | np.floating[Any] | Integer
Pair = Sequence[Integer] | Array

_ARRAYS = (Tensor, np.ndarray)  # to torch.compile, a numpy scalar is an array too


def number(name: str, value: Any) -> float:
    if type(value) is float and -math.inf < value < math.inf:
        return value
    return checks.number(name, _unwrap(name, value), positive=False)


def integer(name: str, value: Any, low: int, high: int) -> int:
    if type(value) is int and low <= value <= high:
        return value
    return checks.integer(name, _unwrap(name, value), low, high)


def pair(name: str, value: Any) -> Sequence[Any]:
    """The two parts, which are yet to be checked."""
    if isinstance(value, (tuple, list)) and len(value) == 2:
        return value
    if isinstance(value, _ARRAYS):
        if math.prod(value.shape) == 2:
            return _read(name, value)
    elif isinstance(value, Sequence) and not isinstance(value, (str, bytes)) and len(value) == 2:
        return value
    raise InvalidArgumentError(f"{name} must be a pair (left, right), not {value!r}")


def length_hint(name: str, value: Any) -> int | None:
    """Callers often pass a tensor's `max()`. A hint is not worth a sync or a graph break."""
    if value is None or isinstance(value, _ARRAYS if torch.compiler.is_compiling() else Tensor):
        return None
    return integer(name, value, 0, checks.MAX_POSITION)


def _unwrap(name: str, value: Any) -> Any:
    if isinstance(value, _ARRAYS) and math.prod(value.shape) == 1:
        return _read(name, value)[0]
    return value


def _read(name: str, array: Array) -> list[Any]:
    """The values choose the kernel, so a tracer must not be left with symbols for them."""
    read = torch.compiler.disable(_to_list) if torch.compiler.is_compiling() else _to_list
    values: list[Any] = read(name, array)
    return values


def _to_list(name: str, array: Array) -> list[Any]:
    if isinstance(array, Tensor):
        if array.is_meta:
            raise InvalidArgumentError(f"{name} is a meta tensor, which has no value to read")
        if array.is_cuda and torch.cuda.is_current_stream_capturing():
            raise InvalidArgumentError(
                f"{name} is on a GPU, where it cannot be read while a CUDA graph is captured; "
                "pass a Python value"
            )
    return list(array.reshape(-1).tolist())
