"""Calls that launch every kernel of sampled decode, for compiling without a GPU."""

import torch

from tests.attention.launches import use_portable_kernels
from tests.attention.reference import make_batch
from tests.attention.sampled.draws import sample


def every_kernel():
    use_portable_kernels()
    batch = make_batch("cpu", [40, 9], heads=(16, 4), dims=(128, 128), dtype=torch.bfloat16)
    for method in ("prop", "flash"):
        sample(batch, method, "triton", return_lse=True)
