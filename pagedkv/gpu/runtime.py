"""What a device offers to Triton kernels, and the one place that launches them."""

import contextlib
import functools
import importlib.util
import threading
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from pagedkv.errors import BackendError
from pagedkv.gpu import toolchain


class Hardware(NamedTuple):
    """The facts that launch settings may depend on."""

    name: str
    num_sms: int
    shared_memory: int  # bytes that one program may use
    capability: int  # NVIDIA's, as in 90 for Hopper; 0 on other makers' cards

    @property
    def has_pdl(self) -> bool:
        """Whether a kernel can start while the one before it drains (dependent launch)."""
        return self.capability >= 90


class Launch(NamedTuple):
    """A compiled kernel on a fixed grid, and all its arguments."""

    kernel: Any
    grid: tuple[int, ...]  # of three axes
    arguments: tuple[Any, ...]


class _Recorder(threading.local):
    launches: list[Launch] | None = None
    compiles_only = False


_recorder = _Recorder()

# Enough SMs that tests in the interpreter split their work as a GPU would.
INTERPRETER = Hardware("interpreter", num_sms=8, shared_memory=227 * 1024, capability=0)


def has_triton(device: torch.device) -> bool:
    """Whether `device` is a GPU, and Triton is installed."""
    return device.type == "cuda" and importlib.util.find_spec("triton") is not None


@functools.cache
def hardware(device: torch.device) -> Hardware:
    """Describe the device of a tensor."""
    if device.type != "cuda":
        return INTERPRETER
    card: Any = torch.cuda.get_device_properties(device)  # whose fields differ by maker
    if torch.version.hip:
        return Hardware(card.name, card.multi_processor_count, card.shared_memory_per_block, 0)
    capability = 10 * card.major + card.minor
    return Hardware(
        card.name, card.multi_processor_count, card.shared_memory_per_block_optin, capability
    )


def launch(
    kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **constants: Any
) -> None:
    """Run `kernel` on the current stream of `device`, which need not be the current device.

    A kernel that is given `PDL=True` may start before its predecessor has ended, so it must call
    `wait_for_predecessor` before it touches any memory that another kernel writes or reads.
    """
    if _recorder.compiles_only:
        grid = (0,)
    constants.setdefault("enable_fp_fusion", True)  # off by default from Triton 3.10 on
    if constants.get("PDL"):
        constants["launch_pdl"] = True
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            _run(kernel, grid, args, constants)
        return
    compiled = _run(kernel, grid, args, constants)
    if _recorder.launches is not None:
        rest = (constants[name] for name in kernel.arg_names[len(args) :])
        _recorder.launches.append(Launch(compiled, (*grid, 1, 1)[:3], (*args, *rest)))


def _run(kernel: Any, grid: tuple[int, ...], args: Any, constants: dict[str, Any]) -> Any:
    """Tiles are sized by an estimate of shared memory, which another compiler may exceed."""
    try:
        return kernel[grid](*args, **constants)
    except Exception as error:
        from triton import OutOfResources  # this module must load without Triton

        if cause := toolchain.explain(error):
            raise BackendError(f"backend 'triton' cannot start. {cause}") from error
        stages = constants.get("num_stages", 1)
        if not isinstance(error, OutOfResources) or stages == 1:
            raise
    message = f"{kernel.__name__} does not fit this card with {stages} stages, so it gets fewer"
    warnings.warn(f"{message}: the same results, more slowly", RuntimeWarning, stacklevel=2)
    return _run(kernel, grid, args, constants | {"num_stages": stages - 1})


@contextlib.contextmanager
def compiling_only() -> Iterator[None]:
    """Give this thread's launches empty grids, so that they compile and run nothing."""
    _recorder.compiles_only = True
    try:
        yield
    finally:
        _recorder.compiles_only = False


def is_recording() -> bool:
    return _recorder.launches is not None


@contextlib.contextmanager
def recording() -> Iterator[list[Launch]]:
    """Collect this thread's launches on the current GPU."""
    launches: list[Launch] = []
    _recorder.launches = launches
    try:
        yield launches
    finally:
        _recorder.launches = None
