"""All ranks' ends of a fused exchange, in one process."""

import torch

from pagedkv.attention.sharded import fused


def connect(num_ranks, largest_result, device, timeout=5.0):
    shape = fused.shape_for(num_ranks, *largest_result)
    inboxes = torch.zeros(num_ranks, fused.inbox_size(shape), device=device)
    return [fused.FusedExchange(shape, list(inboxes), rank, timeout) for rank in range(num_ranks)]
