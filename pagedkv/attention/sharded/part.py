"""What one rank has to tell the others."""

from typing import NamedTuple

import torch
from torch import Tensor

PADDING = 16  # elements; Triton would compile anew for a length that stopped being a multiple


class Part(NamedTuple):
    """The result over one rank's keys. It is float32, so that only the merged result is rounded."""

    message: Tensor  # flat: `out`, then `lse`, then padding
    out: Tensor  # [batch, heads, dim]
    lse: Tensor  # [batch, heads]


def empty_part(shape: torch.Size, device: torch.device) -> Part:
    length = shape.numel() + shape[:-1].numel()
    message = torch.empty(length + -length % PADDING, dtype=torch.float32, device=device)
    return Part(message, *unpack(message, shape))


def unpack(messages: Tensor, shape: torch.Size) -> tuple[Tensor, Tensor]:
    """Views of the output and the log-sum-exp in each of `messages`, [..., length]."""
    middle = shape.numel()
    out, lse = messages[..., :middle], messages[..., middle : middle + shape[:-1].numel()]
    return out.unflatten(-1, shape), lse.unflatten(-1, shape[:-1])
