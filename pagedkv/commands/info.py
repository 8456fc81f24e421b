"""Show the device, its kernels, and which attention back ends run on it."""

import argparse
import importlib.metadata
import platform

from pagedkv import __version__

INDENT = " " * 14


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--check", action="store_true", help="run each available back end against the reference"
    )


def run(arguments: argparse.Namespace) -> int:
    from pagedkv.attention import available_backends

    versions = {"pagedkv": __version__, "python": platform.python_version()}
    versions |= {name: _version(name) for name in ("torch", "triton", "transformers")}
    print(", ".join(f"{name} {version}" for name, version in versions.items()))
    for device, description in _devices().items():
        print(f"device: {device} ({description})")
        for operator, kernel in _kernels(device).items():
            print(f"  {operator:<22}{kernel}")
    print("attention back ends:")
    passed = True
    for backend in available_backends().values():
        if not backend.available:
            print(f"  {backend.name:<12}unavailable: {backend.reason}")
            continue
        kind = "exact" if backend.exact else "approximate"
        print(f"  {backend.name:<12}available ({backend.version}), {kind}")
        print(f"{INDENT}supports {backend.supports}")
        if arguments.check:
            passed &= _check(backend.name)
    return 0 if passed else 1


def _check(backend: str) -> bool:
    from pagedkv.tuning.self_check import try_operators

    passed = True
    for trial in try_operators(backend):
        print(f"{INDENT}{trial.operator}: {'ok' if trial.passed else 'FAILED'}, {trial.finding}")
        passed &= trial.passed
    return passed


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _devices() -> dict[str, str]:
    import torch

    if not torch.cuda.is_available():
        why = "torch sees no GPU" if torch.backends.cuda.is_built() else "torch has no GPU support"
        return {"cpu": f"{platform.machine()}, threads: {torch.get_num_threads()}; {why}"}
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return {
        f"cuda:{index}": f"{card.name}, {card.total_memory / 2**30:.0f} GiB, "
        f"{card.multi_processor_count} SMs, capability {card.major}.{card.minor}"
        for index, card in enumerate(cards)
    }


def _kernels(name: str) -> dict[str, str]:
    """What each operator runs on this device, unless a call names a back end."""
    import torch

    from pagedkv.attention import backends
    from pagedkv.attention.backends import hopper_choice
    from pagedkv.gpu import toolchain

    device = torch.device(name)
    default = backends.canonical_name(None, device)
    if default == "torch":
        common = fastest = "plain torch"
    elif not backends.runs_on(default, device):
        common = fastest = "none, without Triton"
    elif missing := toolchain.what_is_missing():
        common = fastest = f"none. {missing}"
    else:
        common, why = "portable kernel", hopper_choice.why_not(device)
        fastest = f"{common}: {why}" if why else "Hopper kernel"
    return {
        "paged_decode": fastest,
        "paged_decode, MLA": fastest,
        "paged_prefill, fmha": fastest,
        "write_kv": common,
        "merge_states": common,
    }
