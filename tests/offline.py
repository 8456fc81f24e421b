"""Compile the kernels that some code would launch, for a GPU that is not there.

    python -m tests.offline sm_90 tests.attention.launches:decode

calls `decode()` with CPU tensors, compiles each launch in place of running it, and prints a line
for each kernel. It needs a process of its own, since the interpreter replaces kernels at import.
"""

import importlib
import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

TARGETS = {
    "sm_80": (("cuda", 80, 32), ("A100", 108, 163 * 1024, 80)),
    "sm_86": (("cuda", 86, 32), ("RTX 3090", 82, 99 * 1024, 86)),
    "sm_89": (("cuda", 89, 32), ("L40S", 142, 99 * 1024, 89)),
    "sm_90": (("cuda", 90, 32), ("NVIDIA H100 80GB HBM3", 132, 227 * 1024, 90)),
    "sm_100": (("cuda", 100, 32), ("B200", 148, 227 * 1024, 100)),
    "sm_120": (("cuda", 120, 32), ("RTX 5090", 170, 99 * 1024, 120)),
    "gfx942": (("hip", "gfx942", 64), ("MI300X", 304, 64 * 1024, 0)),
}
SM_90 = pytest.param("sm_90", marks=pytest.mark.sm_90)
OTHERS = [pytest.param(name, marks=pytest.mark.slow) for name in TARGETS if name != "sm_90"]
PORTABLE = [SM_90, *OTHERS]


def compiled_kernels(target, function):
    """The names of the kernels that `function` launches, each compiled and fitting `target`."""
    env = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.offline", target, function]
    root = Path(__file__).parents[1]
    result = subprocess.run(command, env=env, cwd=root, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    assert "nanobind: leaked" not in result.stderr
    return {line.split()[0] for line in result.stdout.splitlines()}


def pretend(target, on_compiled):
    """From now on, a launch compiles for `target` and passes the result to `on_compiled`."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import KernelInterface

    from pagedkv.attention.kernels.hopper import releases
    from pagedkv.gpu import runtime

    gpu, card = TARGETS[target]
    releases.KNOWN = (releases.installed(),)  # a new release's trial would need the card

    class Driver:
        def get_current_target(self):
            return GPUTarget(*gpu)

        def get_current_device(self):
            return 0

        def get_current_stream(self, device):
            return 0

    def compile_only(kernel, grid):
        return lambda *args, **kwargs: on_compiled(kernel.warmup(*args, grid=grid, **kwargs))

    triton.runtime.driver.set_active(Driver())
    KernelInterface.__getitem__ = compile_only
    runtime.INTERPRETER = runtime.Hardware(*card)
    runtime.hardware.cache_clear()


def assert_warps_meet_before_each_arrival(ptx):
    """One thread frees a buffer for all its warps, and only some releases add the barrier."""
    steps = re.findall(r"bar\.sync|bar\.warp\.sync|wgmma|ld\.shared|mbarrier\.arrive\.shared", ptx)
    before = {a for a, b in itertools.pairwise(steps) if b.startswith("mbarrier") and a != b}
    assert before, "no arrival was found"
    assert before <= {"bar.sync", "bar.warp.sync"}, before


def assert_descriptors_are_whole(sass):
    """The ptxas of Triton 3.6 has taken both halves of a product's descriptor from one register."""
    low_halves = {}  # by the predicate that holds the carry
    for name, operands in re.findall(r"\b(U[A-Z][\w.]*|R2UR\S*|S2UR) ([^;]*);", sass):
        target, *rest = operands.strip().split(", ")
        if name == "UIADD3.X" and "0x" in rest[1]:
            assert low_halves.get(rest[3]) != rest[0], f"{name} {operands}"
        if name == "UIADD3" and rest[0].startswith("UP") and rest[1] != "URZ":
            low_halves[rest[0]] = rest[1]
        low_halves = {carry: source for carry, source in low_halves.items() if source != target}


def main(target, function):
    def report(kernel):
        limit = TARGETS[target][1][2]
        assert kernel.metadata.shared <= limit, f"{kernel.name} takes {kernel.metadata.shared} B"
        if "warp_specialize" in kernel.asm["ttgir"]:
            assert_warps_meet_before_each_arrival(kernel.asm["ptx"])
        if "wgmma" in kernel.asm.get("ptx", ""):
            assert_descriptors_are_whole(kernel.asm["sass"])
        if "griddepcontrol.wait" in kernel.asm.get("ptx", ""):
            assert kernel.metadata.launch_pdl, f"{kernel.name} waits, but cannot start early"
        print(kernel.name, kernel.metadata.shared)

    pretend(target, report)
    module, name = function.split(":")
    getattr(importlib.import_module(module), name)()


if __name__ == "__main__":
    main(*sys.argv[1:])
