"""The back end in plain torch, for any device.

It reads lengths and block ids on the host anyway, so it refuses bad ones even without
`validate=True`: a quick test finds them, and the full validation names them.
"""

import math

import torch
from torch import Tensor

from pagedkv.attention.backends import torch_sampled
from pagedkv.attention.backends.torch_attention import as_factor, attend
from pagedkv.attention.call import Call, Sampling, Scale, Splitting, Write, values_in_keys
from pagedkv.attention.checks import FP8
from pagedkv.attention.validation import validate_slots

SUPPORTS = "every operator and option, on any device; syncs, so not in a CUDA graph"


def version() -> str:
    return str(torch.__version__)


def why_unavailable(device: torch.device) -> None:
    return None


def decode(call: Call, splitting: Splitting) -> None:
    attend(call, batched=not splitting.batch_invariant)


def prefill(call: Call) -> None:
    attend(call, batched=not call.batch_invariant)


def sample(call: Call, sampling: Sampling) -> None:
    if sampling.min_length == 0:
        call.see_no_keys()
    torch_sampled.decode(call, sampling)


@torch.no_grad()
def write_kv(write: Write) -> None:
    num_blocks, block_size = write.k_cache.shape[:2]
    k, v, slots = write.k, write.v, write.slots
    lowest, highest = map(int, slots.aminmax())
    if lowest < -1 or highest >= num_blocks * block_size:
        validate_slots(slots, num_blocks * block_size)
    if lowest < 0:
        kept = slots >= 0
        k, v, slots = k[kept], v[kept], slots[kept]
    where = (slots // block_size, slots % block_size)
    _store(k, write.k_cache, where, write.k_scale)
    if not values_in_keys(write.k_cache, write.v_cache):
        _store(v, write.v_cache, where, write.v_scale)


@torch.no_grad()
def merge_states(outs: Tensor, lses: Tensor, out: Tensor, lse: Tensor) -> None:
    torch.logsumexp(lses, dim=0, out=lse)
    weighted = outs * (lses - lse).exp()[..., None]
    out.copy_(weighted.masked_fill_(lses[..., None] == -math.inf, 0).sum(0))


def _store(new: Tensor, cache: Tensor, where: tuple[Tensor, Tensor], scale: Scale) -> None:
    if scale is not None:
        new = new.float() / as_factor(scale)
    if cache.dtype == FP8:
        limit = torch.finfo(FP8).max
        cache.view(torch.uint8)[where] = new.clamp(-limit, limit).to(FP8).view(torch.uint8)
    else:
        cache[where] = new.to(cache.dtype)
