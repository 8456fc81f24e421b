"""Attention in plain torch: rows are cut into spans, and spans of like size are batched."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pagedkv.attention.call import Call, Scale
from pagedkv.attention.checks import FP8
from pagedkv.attention.validation import validate_call

MAX_ELEMENTS = 2**25  # of the scores or gathered keys that one batched product holds
QUERY_CHUNK = 256  # short enough that a causal chunk skips most of the keys it cannot see


class _Span(NamedTuple):
    """Consecutive queries of one row, and the keys that any of them sees."""

    num_queries: int
    num_keys: int
    row: int
    first_token: int
    first_position: int
    first_key: int


def as_factor(scale: float | Tensor) -> float | Tensor:
    return scale.reshape(()).float() if isinstance(scale, Tensor) else scale


@torch.no_grad()
def attend(call: Call, *, batched: bool) -> None:
    q = call.q.flatten(0, -3)
    out = call.out.new_zeros(*q.shape[:2], call.v_cache.shape[-1])
    lse = None if call.lse is None else call.lse.new_full(q.shape[:2], -math.inf)
    if lse is not None and call.sinks is not None:
        lse[:] = call.sinks
    spans = sorted(find_spans(call), reverse=True)
    for group in batch_spans(call, spans) if batched else ([span] for span in spans):
        with without_autocast(q.device):
            tokens, group_out, group_lse = _attend_group(call, q, group)
        out[tokens] = group_out.to(out.dtype)
        if lse is not None and group_lse is not None:
            lse[tokens] = group_lse
    call.out.copy_(out.view(call.out.shape))
    if call.lse is not None and lse is not None:
        call.lse.copy_(lse.view(call.lse.shape))


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """A host program's autocast would round the float32 products."""
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def find_spans(call: Call) -> Iterator[_Span]:
    """Cut the rows into spans, leaving out those that see no key."""
    batch_size, reach = call.batch_size, call.reach
    seq_lens = [call.capacity] * batch_size if call.seq_lens is None else call.seq_lens.tolist()
    if call.query_starts is None:
        per_row = call.q.shape[1] if call.seq_lens is None else 1
        starts = [row * per_row for row in range(batch_size + 1)]
    else:
        starts = call.query_starts.tolist()
        if starts[0] < 0 or starts[-1] > len(call.q) or starts != sorted(starts):
            validate_call(call)
    if min(seq_lens) < 0 or max(seq_lens) > call.capacity:
        validate_call(call)
    chunk = 1 if call.batch_invariant else QUERY_CHUNK  # alone, a query has one set of shapes
    for row, (start, end) in enumerate(itertools.pairwise(starts)):
        seq_len = seq_lens[row]
        offset = seq_len - (end - start) if call.query_offset is None else call.query_offset
        for token in range(start, end, chunk):
            count, position = min(chunk, end - token), offset + token - start
            first_key = 0 if call.window is None else max(0, position + 1 - call.window)
            end_key = seq_len if reach is None else min(seq_len, position + count + reach)
            if end_key > first_key:
                yield _Span(count, end_key - first_key, row, token, position, first_key)


def batch_spans(call: Call, spans: list[_Span]) -> Iterator[list[_Span]]:
    """Batch spans, sorted longest first, so that padding and memory stay small."""
    num_kv_heads, head_dim = call.k_cache.shape[2:]
    group: list[_Span] = []
    for span in spans:
        if group:
            longest = group[0]
            per_key = max(longest.num_queries * call.q.shape[-2], num_kv_heads * head_dim)
            if (
                span.num_queries != longest.num_queries
                or 2 * span.num_keys + 32 < longest.num_keys
                or (len(group) + 1) * longest.num_keys * per_key > MAX_ELEMENTS
            ):
                yield group
                group = []
        group.append(span)
    if group:
        yield group


def _attend_group(
    call: Call, q: Tensor, spans: list[_Span]
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The tokens [spans, queries] of the group, their output, and their log-sum-exp if wanted."""
    fields = torch.tensor(spans, device=q.device).T[..., None]
    _, num_keys, rows, first_token, first_position, first_key = fields
    queries = torch.arange(spans[0].num_queries, device=q.device)
    keys = first_key + torch.arange(spans[0].num_keys, device=q.device)  # [spans, keys]
    tokens, positions = first_token + queries, (first_position + queries)[..., None]

    end_key = first_key + num_keys
    visible = (keys < end_key)[:, None]  # [spans, queries or 1, keys]
    if call.reach is not None:
        visible = visible & (keys[:, None] <= positions + call.reach)
    if call.window is not None:
        visible = visible & (keys[:, None] > positions - call.window)

    # Padding repeats a row's last key: an unused slot may hold NaN, which no mask would hide.
    where = locate(call, rows, keys.minimum(end_key - 1))
    k = gather(call.k_cache, where, call.k_scale)
    v = gather(call.v_cache, where, call.value_scale)
    bias = None
    if call.alibi_slopes is not None:  # [spans, heads, queries, keys]
        slopes = call.alibi_slopes[rows[:, 0], :, None, None].float()
        bias = -slopes * (keys[:, None] - positions).abs()[:, None]
    out, lse = _softmax_attention(call, q[tokens].float(), k, v, visible, bias)
    if call.sinks is not None and lse is not None:
        with_sinks = lse.logaddexp(call.sinks.float())
        out, lse = out * (lse - with_sinks).exp().nan_to_num(0)[..., None], with_sinks
    return tokens, out, lse


def locate(call: Call, rows: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """The block and the offset of each key."""
    if call.block_tables is None:
        return rows.expand_as(keys), keys
    num_blocks, block_size = call.k_cache.shape[:2]
    blocks = call.block_tables[rows, keys // block_size].long()
    lowest, highest = map(int, blocks.aminmax())
    if lowest < 0 or highest >= num_blocks:
        validate_call(call)
    return blocks, keys % block_size


def gather(cache: Tensor, where: tuple[Tensor, Tensor], scale: Scale) -> Tensor:
    """[spans, kv_heads, keys, dim] in float32."""
    blocks, offsets = where
    stored = cache.view(torch.uint8) if cache.dtype == FP8 else cache
    if cache.stride(0) == cache.shape[1] * cache.stride(1):  # several times faster on a CPU
        slots = (blocks * cache.shape[1] + offsets).flatten()
        found = stored.flatten(0, 1).index_select(0, slots).unflatten(0, blocks.shape)
    else:
        found = stored[blocks, offsets]
    values = found.view(cache.dtype).float().transpose(1, 2)
    return values if scale is None else values * as_factor(scale)


def _softmax_attention(
    call: Call, q: Tensor, k: Tensor, v: Tensor, visible: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Attend with the heads that share keys stacked as extra queries, so K and V are not copied."""
    num_queries, num_kv_heads = q.shape[1], k.shape[1]
    group_size = q.shape[2] // num_kv_heads
    stacked = q.unflatten(2, (num_kv_heads, group_size)).permute(0, 2, 3, 1, 4).flatten(2, 3)
    mask = (visible if visible.shape[1] == 1 else visible.repeat(1, group_size, 1))[:, None]
    if all(each is None for each in (call.lse, call.soft_cap, call.sinks, bias)):
        out = F.scaled_dot_product_attention(stacked, k, v, attn_mask=mask, scale=call.scale)
        lse = None
    else:
        scores = stacked @ k.mT * call.scale
        if call.soft_cap is not None:
            scores = call.soft_cap * torch.tanh(scores / call.soft_cap)
        if bias is not None:
            scores += bias.reshape(scores.shape)
        scores = scores.masked_fill_(~mask, -math.inf)
        out, lse = scores.softmax(-1) @ v, scores.logsumexp(-1)
    out = out.masked_fill(~mask.any(-1, keepdim=True), 0)

    def unstack(result: Tensor) -> Tensor:
        return result.unflatten(2, (group_size, num_queries)).movedim(3, 1).flatten(2, 3)

    return unstack(out), None if lse is None else unstack(lse)
