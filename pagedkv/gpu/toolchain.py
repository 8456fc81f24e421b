"""Before its first launch on a GPU, Triton builds a small C extension and hashes its own files."""

import os
import shutil
import sysconfig
import threading
import traceback
from pathlib import Path


def hash_ahead() -> None:
    """The hash takes half a second, but hardly needs the interpreter, so it can run beside us."""
    from triton.runtime import cache

    if hasattr(cache, "triton_key"):  # private, and it remembers its result
        threading.Thread(target=cache.triton_key, name="pagedkv-triton-hash").start()


def explain(error: Exception) -> str | None:
    """If `error` came from that build, what it lacked. A cached build needs nothing."""
    frames = traceback.extract_tb(error.__traceback__)
    building = any(Path(frame.filename).match("triton/runtime/build.py") for frame in frames)
    return what_is_missing() if building else None


def what_is_missing() -> str | None:
    """What keeps Triton from building it, and the remedy; None if all is in place."""
    if chosen := os.environ.get("CC"):
        if not shutil.which(chosen):
            return f"Triton needs a C compiler, and CC names {chosen!r}, which is no program"
    elif not (shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler: install gcc or clang (`apt install gcc`), or set CC"
    header = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")
    if not header.exists():
        package = f"python{sysconfig.get_python_version()}-dev"
        return f"Triton needs Python's headers, and there is no {header}: `apt install {package}`"
    return None
