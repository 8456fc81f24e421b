"""Sampled decode in plain torch. It draws as the kernels do, but reads all of V."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pagedkv.attention.backends import torch_attention
from pagedkv.attention.call import Call, Sampling
from pagedkv.attention.tiles.sampled import MIX_FIRST, MIX_SECOND, MIX_STEP, flash_tile


@torch.no_grad()
def decode(call: Call, sampling: Sampling) -> None:
    """Fill the rows that see some key, and at least `min_length`."""
    spans = [
        span for span in torch_attention.find_spans(call) if span.num_keys >= sampling.min_length
    ]
    for group in torch_attention.batch_spans(call, sorted(spans, reverse=True)):
        _, num_keys, rows, _, positions, first_key = torch.tensor(group, device=call.q.device).T
        steps = torch.arange(group[0].num_keys, device=call.q.device)
        # Padding repeats a row's last key: an unused slot may hold NaN, which no mask would hide.
        keys = (first_key[:, None] + steps).minimum(positions[:, None])
        where = torch_attention.locate(call, rows[:, None], keys)
        k = torch_attention.gather(call.k_cache, where, call.k_scale)
        v = torch_attention.gather(call.v_cache, where, call.value_scale)

        grouped = call.q[rows].float().unflatten(1, (k.shape[1], -1))
        with torch_attention.without_autocast(k.device):
            scores = (grouped @ k.mT).flatten(1, 2) * call.scale
        if call.soft_cap is not None:
            scores = call.soft_cap * torch.tanh(scores / call.soft_cap)
        scores.masked_fill_(steps >= num_keys[:, None, None], -math.inf)
        own = sampling._replace(seeds=sampling.seeds[rows])
        weights = sampled_softmax(scores, num_keys, positions, own, flash_tile(call))
        with torch_attention.without_autocast(k.device):
            out = weights.unflatten(1, grouped.shape[1:3]) @ v
        call.out[rows] = out.flatten(1, 2).to(call.out.dtype)
        if call.lse is not None:
            call.lse[rows] = scores.logsumexp(-1)


def sampled_softmax(
    scores: Tensor, num_keys: Tensor, positions: Tensor, sampling: Sampling, tile: int
) -> Tensor:
    """Sparse weights whose mean over seeds is the softmax of `scores` [rows, heads, keys].

    Scores are -inf after a row's `num_keys`. `tile` is `flash`'s; `prop` is the same draw with a
    whole row as its one tile.
    """
    width = scores.shape[-1]
    if sampling.method == "prop":
        tile = width
    weights = F.pad(scores.softmax(-1), (0, -width % tile)).unflatten(-1, (-1, tile))
    num_tiles = (num_keys + tile - 1) // tile
    budgets = (sampling.num_samples // num_tiles).clamp(min=1)[:, None, None, None]
    offsets = _offsets(sampling, positions, *weights.shape[1:3])[..., None]

    running = weights.cumsum(-1)
    masses = running[..., -1:].clone()
    drawn = running.div_(masses.where(masses != 0, 1)).mul_(budgets).add_(offsets).floor_()
    counts = drawn.diff(prepend=torch.zeros_like(masses))
    return counts.mul_(masses / budgets).flatten(-2)[..., :width]


def _offsets(sampling: Sampling, positions: Tensor, num_heads: int, num_tiles: int) -> Tensor:
    """A uniform draw from [0, 1) for each of [rows, heads, tiles]."""
    seeds, places = (
        each.long().cpu().numpy().view(np.uint64) for each in (sampling.seeds, positions)
    )
    streams = _mix(_mix(seeds) ^ (np.uint64(sampling.layer << 32) | places))
    heads, tiles = (np.arange(count, dtype=np.uint64) for count in (num_heads, num_tiles))
    bits = _mix(streams[:, None, None] ^ (heads[:, None] << 32 | tiles))
    return torch.from_numpy((bits >> 40).astype(np.float32)).to(positions.device) * 2.0**-24


def _mix(words: np.ndarray) -> np.ndarray:
    words = words + np.uint64(MIX_STEP)
    words = (words ^ words >> 30) * np.uint64(MIX_FIRST)
    words = (words ^ words >> 27) * np.uint64(MIX_SECOND)
    return words ^ words >> 31
