"""Repeat the launches of an earlier call, at a third of the host time of making them anew.

Checking arguments, choosing tiles and letting Triton find its compiled kernel all depend only on
a call's signature: its options, and its tensors' shapes, strides, dtypes, devices and alignment.
A call whose signature was seen before needs only the same launches with other addresses.
"""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from pagedkv.attention.call import Call, Splitting, Workspace
from pagedkv.gpu import runtime
from pagedkv.gpu.runtime import Launch

ALIGNMENT = 16  # bytes; Triton compiles apart for pointers that have it
MAX_SIGNATURES = 1024


def signature(arguments: Sequence[Any], options: tuple[Any, ...]) -> tuple[Any, ...]:
    """All that a call's checks and launches depend on, apart from the addresses."""
    key: list[Any] = [options, torch.cuda.current_device()]
    addresses = []
    for each in arguments:
        if isinstance(each, Tensor):
            address = each.data_ptr()
            addresses.append(address)
            alias = addresses.index(address)  # tells, for one, whether V is a view of K
            key += each.shape, each.stride(), each.dtype, each.device, address % ALIGNMENT, alias
        else:
            key.append(each)
    return tuple(key)


class _Address:
    """Stands for a tensor among a launch's arguments, and keeps no memory alive."""

    value = 0

    def data_ptr(self) -> int:
        return self.value


class _Replay:
    """The launches of one call. Its arguments begin with `q`, and end with `out` or None."""

    def __init__(
        self, launches: Sequence[Launch], arguments: Sequence[Any], call: Call, kept: Workspace
    ) -> None:
        """Raises KeyError if a launch uses a temporary tensor."""
        self._out_shape, self._wants_lse = call.out.shape, call.lse is not None
        tensors: Sequence[Any] = (*arguments[:-1], call.out, call.lse)
        self._addresses = [
            (index, _Address()) for index, each in enumerate(tensors) if isinstance(each, Tensor)
        ]
        stand_ins: dict[int, Any] = {each.data_ptr(): each.data_ptr() for each in kept.buffers}
        stand_ins |= {tensors[index].data_ptr(): address for index, address in self._addresses}
        self._launches = [(run, _substitute(values, stand_ins)) for run, values in launches]

    def __call__(self, arguments: Sequence[Any]) -> tuple[Tensor, Tensor | None]:
        q, out = arguments[0], arguments[-1]
        if out is None:
            out = q.new_empty(self._out_shape)
        lse = q.new_empty(self._out_shape[:-1], dtype=torch.float32) if self._wants_lse else None
        tensors: Sequence[Any] = (*arguments[:-1], out, lse)
        for index, address in self._addresses:
            address.value = tensors[index].data_ptr()
        for run, values in self._launches:
            run(*values)
        return out, lse


class Replays:
    """The decode calls that a plan has served, by signature."""

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], _Replay] = {}

    def find(self, signature: tuple[Any, ...]) -> _Replay | None:
        try:
            return self._known.get(signature)
        except TypeError:  # an argument that cannot be hashed is a bad one, as the checks will say
            return None

    @contextlib.contextmanager
    def learning(
        self, signature: tuple[Any, ...], arguments: Sequence[Any], call: Call, splitting: Splitting
    ) -> Iterator[None]:
        """Remember the launches made inside, unless they alone are not the whole call."""
        with runtime.recording() as launches:
            yield
        if len(self._known) >= MAX_SIGNATURES:
            self._known.clear()
        if launches and splitting.planned is not None:
            with contextlib.suppress(KeyError, TypeError):
                self._known[signature] = _Replay(launches, arguments, call, splitting.planned)


def _substitute(value: Any, stand_ins: dict[int, Any]) -> Any:
    if hasattr(value, "data_ptr"):
        return stand_ins[value.data_ptr()]
    if isinstance(value, tuple):
        return tuple(_substitute(each, stand_ins) for each in value)
    if hasattr(value, "base"):  # a TMA descriptor
        value = copy.copy(value)
        value.base = _substitute(value.base, stand_ins)
    return value
