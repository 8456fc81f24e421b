"""Rotate the new queries and keys, and store the keys and values at the ends of their rows.

A row whose last new key has no place, such as a padding row with a table of -1, is given length 0,
so that attention does not follow its table.
"""

import torch
from torch import Tensor

from pagedkv.attention import dispatch
from pagedkv.attention.call import Call, Rotary, Write
from pagedkv.attention.flash_attn import paths
from pagedkv.attention.validation import validate_call


def append(call: Call, k: Tensor, v: Tensor, rotary: Rotary | None) -> Call:
    """The call that is left to run: with rotated queries, and lengths that count the new keys."""
    assert call.seq_lens is not None
    if k.numel() == 0 and (rotary is None or call.q.numel() == 0):
        return call
    if paths.uses_kernel(k):
        from pagedkv.attention.launch import append as kernel

        return kernel.append(call, k, v, rotary)
    if paths.can_read(k):
        _validate(call, call.seq_lens, k.shape[1])
    return _append_in_torch(call, call.seq_lens, k, v, rotary)


def _validate(call: Call, seq_lens: Tensor, num_new: int) -> None:
    """Raise before the cache changes, if a row that is not padding has no room."""
    new_lens = seq_lens + num_new
    if call.block_tables is not None and num_new:
        new_lens = new_lens.masked_fill((seq_lens == 0) & (call.block_tables[:, 0] < 0), 0)
    validate_call(call)
    validate_call(call._replace(seq_lens=new_lens, window=max(num_new, 1)))  # the new keys' blocks


def _append_in_torch(
    call: Call, seq_lens: Tensor, k: Tensor, v: Tensor, rotary: Rotary | None
) -> Call:
    q, num_new = call.q, k.shape[1]
    positions = seq_lens[:, None] + torch.arange(num_new, device=q.device)
    if rotary is not None:
        steps = torch.arange(q.shape[1], device=q.device) * rotary.query_step
        q, k = _rotate(q, seq_lens[:, None] + steps, rotary), _rotate(k, positions, rotary)
    if num_new == 0:
        return call._replace(q=q)
    slots = _find_slots(call, positions)
    k, v = k.flatten(0, 1), v.flatten(0, 1)
    write = Write(k, v, call.k_cache, call.v_cache, slots.flatten(), None, None)
    dispatch.write_kv(write, None, validate=False)
    return call._replace(q=q, seq_lens=(seq_lens + num_new).masked_fill(slots[:, -1] < 0, 0))


def _find_slots(call: Call, positions: Tensor) -> Tensor:
    """The slot of each of `positions` [batch, tokens], or -1 if it has none."""
    num_blocks, block_size = call.k_cache.shape[:2]
    inside = (positions >= 0) & (positions < call.capacity)
    if call.block_tables is None:
        blocks = torch.arange(len(positions), device=positions.device)[:, None]
    else:
        blocks = call.block_tables.gather(1, positions * inside // block_size).long()
    slots = blocks * block_size + positions % block_size
    return slots.where(inside & (blocks >= 0) & (blocks < num_blocks), -1)


def _rotate(x: Tensor, positions: Tensor, rotary: Rotary) -> Tensor:
    """`x` is [batch, tokens, heads, dim]. Elements past the rotary ones stay as they are."""
    positions = positions.clamp(0, len(rotary.cos) - 1)
    cos, sin = rotary.cos[positions][:, :, None].float(), rotary.sin[positions][:, :, None].float()
    half = cos.shape[-1]
    sizes, axis = ((half, 2), -1) if rotary.interleaved else ((2, half), -2)
    first, second = x[..., : 2 * half].unflatten(-1, sizes).unbind(axis)
    turned = torch.stack([first * cos - second * sin, second * cos + first * sin], axis)
    return torch.cat([turned.flatten(-2).to(x.dtype), x[..., 2 * half :]], -1)
