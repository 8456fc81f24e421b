"""What differs between releases of Gluon. Whatever was renamed has its newest name here."""

from typing import Any

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma


def _find(owner: Any, newest: str, oldest: str) -> Any:
    return getattr(owner, newest if hasattr(owner, newest) else oldest)


barrier = _find(gl, "barrier", "thread_barrier")  # 3.7
async_load = _find(async_copy, "async_load", "async_copy_global_to_shared")  # 3.8
tma_load = _find(tma, "async_load", "async_copy_global_to_shared")  # 3.8
reinterpret = _find(gl.shared_memory_descriptor, "reinterpret", "_reinterpret")  # 3.9

# Triton 3.9's C++ never lets go of this module's layout classes. Through their globals they keep
# its builder alive, and nanobind then prints a page about leaks when the process ends. Python
# empties the globals of a module that is still alive at exit, so have them keep the module alive.
vars(blackwell)["_itself"] = blackwell
