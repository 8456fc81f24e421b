"""Whether a device gets the Hopper kernels, or the portable ones."""

import contextlib
import functools
import os
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from pagedkv.attention.kernels.hopper import releases
from pagedkv.errors import BackendError
from pagedkv.gpu import prepared, runtime

VARIABLE = "PAGEDKV_KERNELS"


class _Override(threading.local):
    hopper: bool | None = None


_override = _Override()
_trial_lock = threading.Lock()
_verdicts: dict[runtime.Hardware, str | None] = {}


def is_chosen(device: torch.device) -> bool:
    """Whether the calls that a Hopper kernel can serve go to it."""
    return why_not(device) is None if _override.hopper is None else _override.hopper


def why_not(device: torch.device) -> str | None:
    """Why this device gets the portable kernels; None if it gets the Hopper ones."""
    card = runtime.hardware(device)
    if reason := _ruled_out(card):
        return reason
    if card not in _verdicts:
        if releases.installed() in releases.KNOWN:
            _verdicts[card] = None
        elif torch.cuda.is_current_stream_capturing():  # the trial syncs
            return _warn("they cannot be tried while a CUDA graph is captured; call once before")
        else:
            _try_once(card, device)
    return _verdicts[card]


@contextlib.contextmanager
def forced(*, hopper: bool) -> Iterator[None]:
    """Make the choice for this thread's calls, so that the two kinds can be compared."""
    before, _override.hopper = _override.hopper, hopper
    prepared.forget()
    try:
        yield
    finally:
        _override.hopper = before
        prepared.forget()


@functools.cache
def _ruled_out(card: runtime.Hardware) -> str | None:
    import triton

    wanted = os.environ.get(VARIABLE) or "auto"
    if wanted not in ("auto", "portable"):
        raise BackendError(f"{VARIABLE} must be 'auto' or 'portable', not {wanted!r}")
    if card.capability != 90:
        return "the Hopper kernels need compute capability 9.0"
    if triton.knobs.runtime.interpret:
        return "the Hopper kernels do not run in Triton's interpreter"
    return f"{VARIABLE} is 'portable'" if wanted == "portable" else None


def _try_once(card: runtime.Hardware, device: torch.device) -> None:
    from pagedkv.attention.launch import hopper_trial  # needs Triton

    # A new thread is free of the caller's torch modes, and of any recording of launches.
    with _trial_lock, ThreadPoolExecutor(1) as thread:
        if card not in _verdicts:
            fault = thread.submit(hopper_trial.find_fault, device).result()
            _verdicts[card] = fault and _warn(fault)
            prepared.forget()  # those made during a capture, which had to do without


def _warn(fault: str) -> str:
    reason = f"the Hopper kernels are new to Triton {releases.installed()}, and {fault}"
    advice = f"They are known to run on Triton {', '.join(releases.KNOWN)}"
    message = f"pagedkv uses its slower, portable kernels: {reason}. {advice}."
    warnings.warn(message, RuntimeWarning, stacklevel=2)
    return reason
