"""Recorded launches, as a function of the addresses of their tensors."""

import copy
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pagedkv.errors import BackendError
from pagedkv.gpu import cuda_driver
from pagedkv.gpu.runtime import Launch

VARIABLE = "PAGEDKV_LAUNCHER"


class UnknownAddressError(LookupError):
    """A launch uses memory that a later call would not have."""


def bind(
    launches: Sequence[Launch], moving: Sequence[Tensor], kept: Sequence[Tensor]
) -> Callable[[list[int]], None]:
    """The result takes new addresses for `moving`, in order. It keeps no tensor alive."""
    table = cuda_driver.address_table([each.data_ptr() for each in (*moving, *kept)])
    pointers = {address: cuda_driver.Pointer(table, index) for index, address in enumerate(table)}
    launches = [each._replace(arguments=_substitute(each.arguments, pointers)) for each in launches]
    count = len(moving)
    device = moving[0].get_device()
    run = cuda_driver.Launches(launches, device) if _uses_driver() else _through_triton(launches)

    def launch(addresses: list[int]) -> None:
        table[:count] = addresses
        run()

    return launch


@functools.cache
def _uses_driver() -> bool:
    wanted = os.environ.get(VARIABLE) or "triton"
    if wanted not in ("triton", "driver"):
        raise BackendError(f"{VARIABLE} must be 'triton' or 'driver', not {wanted!r}")
    if wanted == "driver" and torch.version.hip:
        raise BackendError(f"{VARIABLE}=driver needs an NVIDIA card")
    return wanted == "driver"


def _through_triton(launches: Sequence[Launch]) -> Callable[[], None]:
    runners = [(kernel[grid], arguments) for kernel, grid, arguments in launches]

    def run() -> None:
        for runner, arguments in runners:
            runner(*arguments)

    return run


def _substitute(value: Any, pointers: dict[int, cuda_driver.Pointer]) -> Any:
    if isinstance(value, Tensor):
        if value.data_ptr() not in pointers:
            raise UnknownAddressError
        return pointers[value.data_ptr()]
    if isinstance(value, tuple):
        return tuple([_substitute(each, pointers) for each in value])
    if hasattr(value, "base"):  # a TMA descriptor
        value = copy.copy(value)
        value.base = _substitute(value.base, pointers)
    return value
