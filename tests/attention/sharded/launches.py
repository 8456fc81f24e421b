"""Calls that launch the fused exchange, for compiling without a GPU."""

import torch

from pagedkv.attention.sharded.part import empty_part
from tests.attention.sharded.ends import connect


def exchange():
    for num_ranks, dim, lse in [(8, 128, None), (3, 80, torch.empty(4, 6))]:
        out = torch.empty(4, 6, dim, dtype=torch.bfloat16)
        end = connect(num_ranks, out.shape, out.device)[0]
        end.merge(empty_part(out.shape, out.device), out, lse, None)
