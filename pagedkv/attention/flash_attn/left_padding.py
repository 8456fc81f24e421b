"""Rows of a contiguous cache that begin past their first slot, as pages of one token."""

import torch
from torch import Tensor

from pagedkv.attention.call import Call


def skip_padding(call: Call, padding: Tensor) -> Call:
    """The call over the keys of each row from `padding` on."""
    assert call.seq_lens is not None
    length, device = call.k_cache.shape[1], call.q.device
    rows = call.block_tables
    if rows is None:
        rows = torch.arange(call.batch_size, device=device)[:, None]
    padding = padding.clamp(0, length)
    slots = rows.long() * length + padding[:, None] + torch.arange(length, device=device)
    return call._replace(
        k_cache=call.k_cache.flatten(0, 1)[:, None],
        v_cache=call.v_cache.flatten(0, 1)[:, None],
        block_tables=slots,
        seq_lens=(call.seq_lens - padding).clamp(min=0),
    )
