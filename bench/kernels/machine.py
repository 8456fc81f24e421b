"""The card, the software, and the speeds that no kernel on this card can pass."""

import functools
import importlib.metadata

import torch
import triton
import triton.language as tl

import pagedkv
from pagedkv.tuning import timing

READ_BYTES = 2**31
MATRIX_SIZE = 8192


def describe() -> dict[str, object]:
    return {
        "card": torch.cuda.get_device_name(),
        "versions": _versions(),
        "read_tb_per_s": round(read_ceiling(), 3),
        "matmul_tflop_per_s": round(matmul_ceiling()),
    }


def read_ceiling() -> float:
    """The TB/s of a kernel that only adds up a large buffer, with the best of a few tiles."""
    data = torch.empty(READ_BYTES // 4, device="cuda").normal_()
    times = []
    for tile, num_warps in [(4096, 4), (8192, 8), (32768, 16)]:
        sums = data.new_empty(len(data) // tile)
        launch = functools.partial(_sum_tiles[(len(sums),)], data, sums, tile, num_warps=num_warps)
        times.append(timing.time_calls([launch], rounds=3))
    return READ_BYTES / min(times) / 1e6


def matmul_ceiling() -> float:
    """The TFLOP/s of a large bf16 matrix product."""
    a, b, out = torch.randn(3, MATRIX_SIZE, MATRIX_SIZE, dtype=torch.bfloat16, device="cuda")
    time = timing.time_calls([lambda: torch.matmul(a, b.T, out=out)], rounds=3, min_calls=4)
    return 2 * MATRIX_SIZE**3 / time / 1e6


@triton.jit
def _sum_tiles(data: tl.tensor, sums: tl.tensor, TILE: tl.constexpr) -> None:
    tile = tl.program_id(0)
    tl.store(sums + tile, tl.sum(tl.load(data + tile * TILE + tl.arange(0, TILE))))


def _versions() -> dict[str, str]:
    versions = {
        "pagedkv": pagedkv.__version__,
        "torch": str(torch.__version__),
        "Triton": triton.__version__,
        "cuDNN": str(torch.backends.cudnn.version()),
    }
    for name in ("vllm", "flashinfer-python"):
        for distribution in importlib.metadata.distributions(name=name):
            versions.setdefault(name, distribution.version)
    return versions
