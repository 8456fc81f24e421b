"""Keep the torch modes of the caller's thread out of the engine."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def loading_modes() -> Iterator[None]:
    """Tensors that are made here are ordinary ones, which can be changed in any mode later."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        for mode in overrides("cpu", "cuda"):
            stack.enter_context(mode)
        yield


def overrides(*device_types: str) -> list[contextlib.AbstractContextManager[object]]:
    """What undoes autocast and a default device. Mostly nothing, so that a step pays nothing."""
    modes: list[contextlib.AbstractContextManager[object]] = [
        torch.autocast(device_type, enabled=False)
        for device_type in device_types
        if torch.is_autocast_enabled(device_type)
    ]
    # A default device is a function mode, and asking whether there is any is much quicker.
    if torch.overrides.has_torch_function((None,)) and torch.get_default_device().type != "cpu":
        modes.append(torch.device("cpu"))
    return modes
