"""Show the device, and which attention back ends run on it."""

import argparse
import importlib.metadata
import platform

from pagedkv import __version__


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command has no options."""


def run(arguments: argparse.Namespace) -> int:
    from pagedkv.attention import available_backends

    versions = {"pagedkv": __version__, "python": platform.python_version()}
    versions |= {name: _version(name) for name in ("torch", "triton", "transformers")}
    print(", ".join(f"{name} {version}" for name, version in versions.items()))
    for device in _devices():
        print(f"device: {device}")
    print("attention back ends:")
    for backend in available_backends().values():
        if backend.available:
            status = f"available ({backend.version})" if backend.version else "available"
        else:
            status = f"unavailable: {backend.reason}"
        print(f"  {backend.name:<12}{status}")
    return 0


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _devices() -> list[str]:
    import torch

    if not torch.cuda.is_available():
        why = "torch sees no GPU" if torch.backends.cuda.is_built() else "torch has no GPU support"
        return [f"cpu ({platform.machine()}, threads: {torch.get_num_threads()}; {why})"]
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [
        f"cuda:{index} ({card.name}, {card.total_memory / 2**30:.0f} GiB, "
        f"{card.multi_processor_count} SMs, capability {card.major}.{card.minor})"
        for index, card in enumerate(cards)
    ]
