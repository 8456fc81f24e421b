"""Launch compiled kernels with one call of the CUDA driver each.

Triton's launcher converts every argument in every launch. Here they are converted once, and the
driver reads the addresses straight from a table that all launches of a call share.
"""

import ctypes
import functools
import re
import threading
from collections.abc import Iterator, Sequence
from ctypes import c_int, c_uint, c_void_p
from typing import Any

import torch

from pagedkv.errors import BackendError
from pagedkv.gpu.runtime import Launch

_SCALARS: dict[str, Any] = {
    "i1": ctypes.c_int8,
    "u1": ctypes.c_uint8,
    "i32": ctypes.c_int32,
    "i64": ctypes.c_int64,
    "fp32": ctypes.c_float,
}
_TENSOR_MAP_BYTES = 128
_WARP = 32
_DEPENDENT_LAUNCH = 6  # CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION


class _Attribute(ctypes.Structure):
    """CUlaunchAttribute"""

    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_int * 16))


class _Config(ctypes.Structure):
    """CUlaunchConfig"""

    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("num_attributes", c_uint),
    )


_DEPENDENT = ctypes.pointer(_Attribute(_DEPENDENT_LAUNCH, 0, (1,)))


def address_table(addresses: Sequence[int]) -> Any:
    return (ctypes.c_uint64 * len(addresses))(*addresses)


class Pointer:
    """Stands for a tensor among a launch's arguments: an entry of an address table."""

    def __init__(self, table: Any, index: int) -> None:
        self.cell = ctypes.c_uint64.from_buffer(table, 8 * index)

    def data_ptr(self) -> int:
        return self.cell.value


class _TensorMap:
    """A TMA descriptor. It holds an address, so Triton encodes one for each that it meets."""

    def __init__(self, descriptor: Any, metadata: dict[str, Any]) -> None:
        self._descriptor, self._metadata = descriptor, metadata
        self._encoded = _encodings(repr((descriptor.shape, descriptor.strides, metadata)))

    def locate(self) -> int:
        """Where the host has the descriptor for the tensor's present address."""
        address = self._descriptor.base.data_ptr()
        self._held = self._encoded.get(address) or self._encode(address)
        return self._held[0]

    def _encode(self, address: int) -> tuple[int, Any]:
        from triton.backends.nvidia.driver import make_tensordesc_arg as encode

        unused = [None] * (encode.__code__.co_argcount - 2)  # later releases take one more
        holder = encode(self._descriptor, self._metadata, *unused)[0]
        # The object has no accessor. It is a header, padded for alignment, and the descriptor.
        header = type(holder).__basicsize__ - _TENSOR_MAP_BYTES
        if header not in (64, 128):
            raise _refusal("this Triton keeps TMA descriptors in an unknown form")
        if len(self._encoded) >= 1024:
            self._encoded.clear()
        found = self._encoded[address] = id(holder) + header, holder
        return found


@functools.lru_cache(maxsize=64)
def _encodings(layout: str) -> dict[int, tuple[int, Any]]:
    """By address. A cache's descriptors outlive the calls, whose shapes change in every step."""
    return {}


class Launches:
    """Kernels that are launched one after another, on the current stream of the current GPU."""

    def __init__(self, launches: Sequence[Launch], device: int) -> None:
        import triton

        self._find_stream = functools.partial(
            triton.runtime.driver.active.get_current_stream, device
        )
        self._stream = 0
        self._configs = [_configure(launch) for launch in launches]
        self._values = [_parameters(launch) for launch in launches]
        self._maps: list[tuple[Any, int, _TensorMap]] = []
        self._calls = []
        for launch, config, values in zip(launches, self._configs, self._values, strict=True):
            places = (c_void_p * len(values))()
            for index, value in enumerate(values):
                if isinstance(value, _TensorMap):
                    self._maps.append((places, index, value))
                else:
                    places[index] = ctypes.addressof(value)
            self._calls.append((ctypes.byref(config), c_void_p(launch.kernel.function), places))
        for *_, tensor_map in self._maps:
            tensor_map.locate()  # which may refuse
        self._kernels = [launch.kernel for launch in launches]  # whose modules must stay loaded
        self._launch = _library().cuLaunchKernelEx

    def __call__(self) -> None:
        if (stream := self._find_stream()) != self._stream:
            self._stream = stream
            for config in self._configs:
                config.stream = stream
        for places, index, tensor_map in self._maps:
            places[index] = tensor_map.locate()
        for settings, function, places in self._calls:
            if status := self._launch(settings, function, places, None):
                message = ctypes.c_char_p(b"unknown error")
                _library().cuGetErrorString(status, ctypes.byref(message))
                raise RuntimeError(f"CUDA error {status} in a launch: {message.value!r}")


def make_context_ahead(device: torch.device) -> None:
    """Make the context that torch will use, on a thread that needs no interpreter and never syncs.

    If that fails, so does torch, which says why.
    """
    if torch.version.cuda:
        threading.Thread(target=_make_context, args=[device.index], name="pagedkv-context").start()


def _make_context(index: int) -> None:
    device, context = c_int(), c_void_p()
    if not _library().cuInit(0) and not _library().cuDeviceGet(ctypes.byref(device), index):
        _library().cuDevicePrimaryCtxRetain(ctypes.byref(context), device)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _configure(launch: Launch) -> _Config:
    facts = launch.kernel.metadata
    needs_scratch = facts.global_scratch_size or facts.profile_scratch_size
    if needs_scratch or facts.num_ctas != 1 or facts.launch_cooperative_grid:
        raise _refusal(f"{facts.name} needs more than a plain launch")
    block = (_WARP * facts.num_warps, 1, 1)
    return _Config(launch.grid, block, facts.shared, None, _DEPENDENT, int(facts.launch_pdl))


def _parameters(launch: Launch) -> list[Any]:
    """The C values that the kernel takes, checked against its own declaration."""
    kernel = launch.kernel
    descriptors = iter(kernel.metadata.tensordesc_meta or ())
    values = [*_convert(tuple(kernel.src.signature.values()), launch.arguments, descriptors)]
    values += c_void_p(), c_void_p()  # the two kinds of scratch that Triton can add
    sizes = [_TENSOR_MAP_BYTES if isinstance(v, _TensorMap) else ctypes.sizeof(v) for v in values]
    if sizes != declared_sizes(kernel):
        raise _refusal(f"this Triton passes other parameters to {kernel.name}")
    return values


def _convert(kind: Any, value: Any, descriptors: Iterator[dict[str, Any]]) -> Iterator[Any]:
    """`kind` is Triton's name for the type of `value`, or a tuple of those."""
    if isinstance(kind, tuple):
        for each in zip(kind, value, strict=True):
            yield from _convert(*each, descriptors)
    elif kind in _SCALARS:
        yield _SCALARS[kind](value)
    elif kind.startswith("*"):
        yield value.cell
    elif kind.startswith("tensordesc"):
        yield _TensorMap(value, next(descriptors))
        yield from map(ctypes.c_int32, value.shape)
        yield from map(ctypes.c_int64, value.strides)
    elif kind != "constexpr":
        raise _refusal(f"a kernel has a parameter of type {kind}")


@functools.cache
def declared_sizes(kernel: Any) -> list[int]:
    """The bytes of each parameter in a compiled kernel's PTX."""
    if "ptx" not in kernel.asm:
        raise _refusal(f"Triton kept no PTX of {kernel.name}, as with TRITON_STORE_BINARY_ONLY")
    header = kernel.asm["ptx"].partition(".entry")[2].partition(")")[0]
    found = re.findall(r"\.param .*?\.[bfsu](\d+) .*?(?:\[(\d+)\])?,?$", header, re.MULTILINE)
    return [int(bits) // 8 * int(count or 1) for bits, count in found]


def _refusal(cause: str) -> BackendError:
    return BackendError(f"kernels cannot be launched through the CUDA driver: {cause}")
