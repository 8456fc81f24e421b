"""What Gluon has renamed since Triton 3.6, under its newest name."""

from typing import Any

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma


def _find(owner: Any, newest: str, oldest: str) -> Any:
    return getattr(owner, newest if hasattr(owner, newest) else oldest)


barrier = _find(gl, "barrier", "thread_barrier")  # 3.7
async_load = _find(async_copy, "async_load", "async_copy_global_to_shared")  # 3.8
tma_load = _find(tma, "async_load", "async_copy_global_to_shared")  # 3.8
reinterpret = _find(gl.shared_memory_descriptor, "reinterpret", "_reinterpret")  # 3.9
