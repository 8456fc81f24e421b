"""Logprobs that depend on a line's logits alone. torch's also depend on where the line lies."""

import torch
from torch import Tensor

from pagedkv.engine.logprobs import LogprobTensors


def score(logits: Tensor, token_ids: Tensor, count: int) -> LogprobTensors:
    """The softmax's denominator is a sum of integers, which is the same in any order."""
    own, vocab_size = token_ids.long()[:, None], logits.shape[1]
    columns = torch.cat([own, _likeliest(logits, min(count, vocab_size))], dim=1) if count else own
    best, unit = logits.amax(1, keepdim=True).float(), 2.0 ** (62 - vocab_size.bit_length())
    total = (logits - best).exp_().mul_(unit).long().sum(1, keepdim=True)
    values = (logits.gather(1, columns) - best) - (total.double() / unit).log().float()
    ranks = 1 + (logits > logits.gather(1, own)).sum(dim=1, dtype=torch.int32)
    return LogprobTensors(columns, values, ranks)


def _likeliest(logits: Tensor, count: int) -> Tensor:
    """Of equal logits, which are common in 16 bits, the lowest id comes first."""
    bits = logits.float().view(torch.int32)
    ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)  # integers in the order of the floats
    keys = (ordered.long() << 32) - torch.arange(logits.shape[1], device=logits.device)
    return keys.topk(count, dim=1).indices
