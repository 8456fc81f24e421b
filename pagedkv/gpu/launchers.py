"""Recorded launches, as a function of the addresses of their tensors."""

import copy
import functools
import os
import warnings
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
    run = _runner(launches, device)

    def launch(addresses: list[int]) -> None:
        table[:count] = addresses
        run()

    return launch


def _runner(launches: Sequence[Launch], device: int) -> Callable[[], None]:
    wanted = _wanted()
    if wanted != "triton":
        try:
            return cuda_driver.Launches(launches, device)
        except BackendError as refusal:
            if wanted == "driver":
                raise
            message = f"{refusal}. Triton's launcher gives the same results, in more host time"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
    return _through_triton(launches)


@functools.cache
def _wanted() -> str:
    wanted = os.environ.get(VARIABLE) or "auto"
    if wanted not in ("auto", "triton", "driver"):
        raise BackendError(f"{VARIABLE} must be 'auto', 'triton' or 'driver', not {wanted!r}")
    if wanted == "driver" and torch.version.hip:
        raise BackendError(f"{VARIABLE}=driver needs an NVIDIA card")
    return "triton" if torch.version.hip else wanted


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
