"""Log-probabilities of given tokens and of the likeliest ones, from logits."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from pagedkv.engine.outputs import Logprob

CHUNK_ELEMENTS = 2**23  # logits scored at once, which bounds the memory that scoring takes
PROMPT_CHUNK_TOKENS = 256  # prompt tokens whose logits exist at once


class LogprobTensors(NamedTuple):
    """Column 0 describes each line's own token, and the others the likeliest tokens in order."""

    token_ids: torch.Tensor  # [lines, 1 + count]
    values: torch.Tensor  # [lines, 1 + count]
    ranks: torch.Tensor  # [lines], of the line's own token, from 1

    def to_host(self) -> "LogprobTensors":
        """Queue a copy to the host. From a GPU it is valid once the stream has come this far."""
        return LogprobTensors(*(part.to("cpu", non_blocking=part.is_cuda) for part in self))

    def entry(self, line: int, count: int) -> dict[int, Logprob]:
        """One line as users see it: its own token first, then the `count` likeliest."""
        own, *token_ids = self.token_ids[line].tolist()[: 1 + count]
        own_value, *values = self.values[line].tolist()[: 1 + count]
        entry = {own: Logprob(own_value, int(self.ranks[line]))}
        for rank, (token_id, value) in enumerate(zip(token_ids, values, strict=True), start=1):
            entry[token_id] = Logprob(value, rank)
        return entry


Score = Callable[[torch.Tensor, torch.Tensor, int], LogprobTensors]
"""What `token_logprobs` does, for a chunk of lines."""


def token_logprobs(
    logits: torch.Tensor, token_ids: torch.Tensor, count: int, score: Score | None = None
) -> LogprobTensors:
    """Score `token_ids` [lines] and the `count` likeliest tokens of each line, with no sync."""
    size = max(1, CHUNK_ELEMENTS // logits.shape[1])
    chunks = zip(logits.split(size), token_ids.split(size), strict=True)
    return _join([(score or _score)(chunk, ids, count) for chunk, ids in chunks])


def prompt_logprobs(
    compute_logits: Callable[[torch.Tensor], torch.Tensor],
    hidden: torch.Tensor,
    next_token_ids: torch.Tensor,
    count: int,
    score: Score | None = None,
) -> LogprobTensors:
    """Score the token that follows each line of `hidden`, never holding all lines' logits."""
    size = PROMPT_CHUNK_TOKENS
    chunks = zip(hidden.split(size), next_token_ids.split(size), strict=True)
    return _join(
        [token_logprobs(compute_logits(chunk), ids, count, score) for chunk, ids in chunks]
    )


def invariant_score(logits: torch.Tensor, token_ids: torch.Tensor, count: int) -> LogprobTensors:
    """A `Score` that depends on a line's logits alone. torch's also depends on where the line lies.

    The softmax's denominator is a sum of integers, which is the same in any order.
    """
    own, vocab_size = token_ids.long()[:, None], logits.shape[1]
    columns = torch.cat([own, _likeliest(logits, min(count, vocab_size))], dim=1) if count else own
    best, unit = logits.amax(1, keepdim=True).float(), 2.0 ** (62 - vocab_size.bit_length())
    total = (logits - best).exp_().mul_(unit).long().sum(1, keepdim=True)
    values = (logits.gather(1, columns) - best) - (total.double() / unit).log().float()
    ranks = 1 + (logits > logits.gather(1, own)).sum(dim=1, dtype=torch.int32)
    return LogprobTensors(columns, values, ranks)


def _likeliest(logits: torch.Tensor, count: int) -> torch.Tensor:
    """Of equal logits, which are common in 16 bits, the lowest id comes first."""
    bits = logits.float().view(torch.int32)
    ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)  # integers in the order of the floats
    keys = (ordered.long() << 32) - torch.arange(logits.shape[1], device=logits.device)
    return keys.topk(count, dim=1).indices


def _score(logits: torch.Tensor, token_ids: torch.Tensor, count: int) -> LogprobTensors:
    own = token_ids.long()[:, None]
    likeliest = logits.topk(min(count, logits.shape[1]), dim=1).indices
    columns = torch.cat([own, likeliest], dim=1)
    values = logits.log_softmax(dim=1, dtype=torch.float32).gather(1, columns)
    ranks = 1 + (logits > logits.gather(1, own)).sum(dim=1, dtype=torch.int32)
    return LogprobTensors(columns, values, ranks)


def _join(parts: list[LogprobTensors]) -> LogprobTensors:
    if len(parts) == 1:
        return parts[0]
    return LogprobTensors(*(torch.cat(tensors) for tensors in zip(*parts, strict=True)))
