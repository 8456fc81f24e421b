"""The back ends, and the choice among them. Each is imported when it is first asked for."""

import functools
import importlib
from dataclasses import dataclass
from typing import Protocol, cast

import torch
from torch import Tensor

from pagedkv.attention.call import Call, Sampling, Splitting, Write
from pagedkv.errors import BackendError

_MODULES = {name: f"{name}_backend" for name in ("triton", "torch", "flash_attn", "flashinfer")}
_ALIASES = {"sdpa": "torch"}


@dataclass(frozen=True)
class BackendInfo:
    """What `available_backends` says of one back end."""

    name: str
    available: bool
    version: str | None
    reason: str | None  # why it is not available, and the cure
    exact: bool
    supports: str


class Backend(Protocol):
    """What each module of this package offers. A call it cannot do raises `BackendError`."""

    SUPPORTS: str

    def version(self) -> str | None: ...
    def why_unavailable(self, device: torch.device) -> str | None: ...
    def decode(self, call: Call, splitting: Splitting) -> None: ...
    def prefill(self, call: Call) -> None: ...  # the dense form too
    def write_kv(self, write: Write) -> None: ...
    def merge_states(self, outs: Tensor, lses: Tensor, out: Tensor, lse: Tensor) -> None: ...


class SamplingBackend(Backend, Protocol):
    def sample(self, call: Call, sampling: Sampling) -> None: ...


def available_backends() -> dict[str, BackendInfo]:
    """Each back end, and whether it runs on this machine's GPU, or on its CPU if it has none."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    infos = {}
    for name in _MODULES:
        backend = _import(name)
        reason = backend.why_unavailable(device)
        infos[name] = BackendInfo(
            name, reason is None, backend.version(), reason, exact=True, supports=backend.SUPPORTS
        )
    return infos


def canonical_name(name: str | None, device: torch.device) -> str:
    """The name of the back end that `name` stands for; None stands for the device's default."""
    if name is None:
        return "triton" if device.type == "cuda" else "torch"
    if not isinstance(name, str) or (name not in _MODULES and name not in _ALIASES):
        raise BackendError(f"backend must be one of {[*_MODULES, *_ALIASES]}, not {name!r}")
    return _ALIASES.get(name, name)


def resolve(name: str | None, device: torch.device) -> str:
    """Like `canonical_name`, but raise unless the back end runs on `device`."""
    name = canonical_name(name, device)
    load(name, device)
    return name


def runs_on(name: str, device: torch.device) -> bool:
    return _import(name).why_unavailable(device) is None


@functools.cache
def load(name: str, device: torch.device) -> Backend:
    backend = _import(name)
    if reason := backend.why_unavailable(device):
        raise BackendError(f"backend {name!r} is not available: {reason}")
    return backend


def _import(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"{__name__}.{_MODULES[name]}"))
