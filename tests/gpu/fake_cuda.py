"""An H100 that runs nothing: Triton compiles and launches as ever, into fake_cuda.c.

It needs a process of its own, which has the library's folder in LD_LIBRARY_PATH.
"""

import contextlib
import ctypes
import importlib.util
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

from tests.offline import TARGETS

BAD_STREAM = 13
stream = 0
_kernels = {}


class Launch(NamedTuple):
    name: str
    settings: tuple  # function, stream, grid, block, shared memory, whether it is dependent
    parameters: list  # the bytes of each


def build(folder):
    """Compile the library, and return the environment of a process that uses it."""
    triton = Path(importlib.util.find_spec("triton").origin).parent
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{triton}/backends/nvidia/include"]
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", *flags, source, "-o", folder / "libcuda.so.1"], check=True)
    env = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    return env | {"LD_LIBRARY_PATH": str(folder), "TRITON_LIBCUDA_PATH": str(folder)}


def install():
    """From now on, CPU tensors pass for those of the card."""
    import torch
    import triton
    from triton.backends.nvidia.driver import CudaDriver

    from pagedkv.attention import backends
    from pagedkv.attention.backends import triton_backend
    from pagedkv.attention.flash_attn import paths
    from pagedkv.attention.kernels.hopper import releases
    from pagedkv.gpu import prepared, runtime

    driver = CudaDriver()
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda device: stream
    driver.get_device_capability = lambda device: (9, 0)
    triton.runtime.driver.set_active(driver)
    runtime.INTERPRETER = runtime.Hardware(*TARGETS["sm_90"][1])
    releases.KNOWN = (releases.installed(),)
    triton_backend.why_unavailable = lambda device: None
    backends.canonical_name = lambda name, device: name or "triton"
    prepared._is_on_current_gpu = lambda value: type(value) is torch.Tensor
    paths.can_read = lambda tensor: False
    run = runtime._run

    def run_and_note(*args):
        kernel = run(*args)
        _kernels[kernel.function] = kernel
        return kernel

    runtime._run = run_and_note


@contextlib.contextmanager
def listening():
    """Collect what reaches the driver. Each kernel must have been launched once before."""
    from pagedkv.gpu.cuda_driver import declared_sizes

    @ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_uint64), ctypes.POINTER(ctypes.c_void_p))
    def listener(settings, places):
        kernel = _kernels[settings[0]]
        sizes = declared_sizes(kernel)
        parameters = [ctypes.string_at(places[index], size) for index, size in enumerate(sizes)]
        launches.append(Launch(kernel.name, tuple(settings[:10]), parameters))

    launches = []
    slot = ctypes.c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "listener")
    slot.value = ctypes.cast(listener, ctypes.c_void_p).value
    try:
        yield launches
    finally:
        slot.value = None
