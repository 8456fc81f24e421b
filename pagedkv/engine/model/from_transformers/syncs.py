"""Find where a model waits for the device, or copies from the host. No CUDA graph can hold that.

It watches torch's functions and not the device, so it gives the same answer on a CPU.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_READS = {
    *("__bool__", "__contains__", "__float__", "__index__", "__int__"),
    *("allclose", "cpu", "equal", "item", "numpy", "tolist"),
}
_SIZED_BY_VALUES = {
    *("argwhere", "bincount", "masked_select", "nonzero", "unique", "unique_consecutive"),
}
_FROM_HOST = {"as_tensor", "tensor"}
_REFERENCES = {"pagedkv.engine.recurrent.reference", "pagedkv.engine.experts.reference"}


def find_sync(run: Callable[[], object], device: torch.device) -> str | None:
    """The first such call in `run`, as in "JetMoeTopKGating calls tolist"."""
    with _Watcher(device) as watcher:
        run()
    return watcher.found


class _Watcher(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.found: str | None = None
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.found is None:
            fault = self._fault(getattr(func, "__name__", ""), args, kwargs)
            if fault and (caller := _calling_module()):
                self.found = f"{caller} {fault}"
        return func(*args, **kwargs)

    def _fault(self, name: str, args: Any, kwargs: dict[str, Any]) -> str | None:
        first = args[0] if args else None
        if not isinstance(first, Tensor):
            is_copy = name in _FROM_HOST and kwargs.get("device") is not None
            return f"calls torch.{name}" if is_copy else None
        if first.device != self._device:
            is_copy = name in ("cuda", "to") and self._device in (*args[1:], kwargs.get("device"))
            return "copies a tensor from the host" if is_copy else None
        if name in ("__getitem__", "__setitem__"):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(isinstance(index, list) for index in indices):
                return "indexes with a list"
            fills = name == "__setitem__" and not isinstance(args[2], Tensor)
            has_mask = any(getattr(index, "dtype", None) == torch.bool for index in indices)
            return "indexes with a mask" if has_mask and not fills else None
        if name == "repeat_interleave":
            repeats = kwargs.get("repeats", args[:2][-1])
            syncs = isinstance(repeats, Tensor) and kwargs.get("output_size") is None
        elif name == "where":
            syncs = len(args) + len(kwargs) == 1
        else:
            syncs = name in _READS or name in _SIZED_BY_VALUES or name == "new_tensor"
        return f"calls {name}" if syncs else None


def _calling_module() -> str | None:
    """`None` inside our references, which read values only where no graph runs."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") in _REFERENCES:
            return None
        if isinstance(module := frame.f_locals.get("self"), nn.Module):
            return type(module).__name__
        frame = frame.f_back
    return "the model"
