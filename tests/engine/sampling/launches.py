"""The sampler's launches, for compiling without a GPU."""

import torch

from pagedkv.engine.sampling.sampler import Sampler


def sample():
    sampler = Sampler(2, 151_936, device="cpu", use_triton=True)
    sampler.sample(
        torch.empty(2, 151_936, dtype=torch.bfloat16), torch.arange(2, dtype=torch.int32)
    )
