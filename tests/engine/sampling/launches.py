"""The sampler's launches, for compiling without a GPU."""

import torch

from pagedkv.engine.sampling.rows import Masks
from pagedkv.engine.sampling.sampler import Sampler


def sample(masks=None):
    sampler = Sampler(2, 151_936, device="cpu", use_triton=True)
    sampler.sample(
        torch.empty(2, 151_936, dtype=torch.bfloat16),
        torch.arange(2, dtype=torch.int32),
        masks=masks,
    )


def sample_with_masks():
    sample(Masks(torch.ones(1, 4748, dtype=torch.int32), torch.zeros(2, dtype=torch.int32)))
