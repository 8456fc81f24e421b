import math

import pytest
import torch

from pagedkv.attention.flash_attn import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
)
from pagedkv.errors import InvalidArgumentError
from tests.attention.flash_attn import definition
from tests.attention.flash_attn.definition import angles, assert_same, random
from tests.attention.reference import make_batch

pytestmark = pytest.mark.usefixtures("each_backend")
MASKS = [{}, {"causal": True, "softcap": 3.0}, {"window_size": (9, 1)}]


def slopes(like, *shape):
    return random(like.float(), *shape).abs() / 4


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("num_queries", [1, 11])
def test_dense_alibi(device, half, num_queries, mask):
    like = torch.empty(0, dtype=half, device=device)
    q, (k, v) = random(like, 2, num_queries, 4, 32), random(like, 2, 2, 20, 2, 32)
    options = {"alibi_slopes": slopes(q, 2, 4), **mask}
    result = flash_attn_func(q, k, v, return_attn_probs=True, **options)
    assert_same(result, definition.batched(q, list(zip(k, v, strict=True)), **options))


@pytest.mark.parametrize("mask", MASKS[:2])
def test_varlen_alibi(device, half, mask):
    batch = make_batch(device, [30, 5], [12, 3], dtype=half)
    options = {"alibi_slopes": slopes(batch.q, 4), **mask}
    k, v = (torch.cat(parts) for parts in zip(*batch.rows, strict=True))
    starts = batch.query_starts, batch.query_starts.new_tensor([0, 30, 35])
    result = flash_attn_varlen_func(
        batch.q, k, v, *starts, 12, 30, return_attn_probs=True, **options
    )
    assert_same(result, definition.ragged(batch.q, batch.query_starts, batch.rows, **options))


@pytest.mark.parametrize(
    ("num_queries", "rows", "heads_first", "mask"),
    [(1, None, False, MASKS[0]), (3, [3, 0, 1], False, MASKS[1]), (3, None, True, MASKS[2])],
)
def test_left_padding_is_skipped_but_counts_as_positions(
    device, half, num_queries, rows, heads_first, mask
):
    like = torch.empty(0, dtype=half, device=device)
    q, (k, v) = random(like, 3, num_queries, 4, 32), random(like, 2, 3, num_queries, 2, 32)
    caches, (cos, sin) = random(like, 2, 4, 40, 2, 32), angles(like, 40, 8)
    if heads_first:
        caches = caches.transpose(2, 3).contiguous().transpose(2, 3)
    padding, lengths, kept, rotated = [7, 0, 20], [30, 4, 20], [], []
    for index, row in enumerate(rows or range(3)):
        caches[:, row, : padding[index]] = math.nan
        positions = lengths[index] + torch.arange(num_queries, device=device)
        new_q, new_k = (definition.rotate(x[index], positions, cos, sin, True) for x in (q, k))
        old_k, old_v = caches[:, row, padding[index] : lengths[index]]
        kept.append((torch.cat([old_k, new_k]), torch.cat([old_v, v[index]])))
        rotated.append(new_q)
    integers = {"cache_seqlens": lengths, "cache_leftpad": padding, "cache_batch_idx": rows}
    integers = {name: x and torch.tensor(x, device=device).int() for name, x in integers.items()}
    options = {"alibi_slopes": slopes(q, 3, 4), **mask}
    result = flash_attn_with_kvcache(
        q, *caches, k, v, cos, sin, return_softmax_lse=True, **integers, **options
    )
    assert_same(result, definition.batched(rotated, kept, **options))


@pytest.mark.parametrize("padding", [[0, -1], [0, 4]])
def test_padding_outside_a_row_is_refused_before_anything_is_written(padding):
    q, caches = torch.ones(2, 1, 2, 32), torch.zeros(2, 2, 8, 2, 32)
    with pytest.raises(InvalidArgumentError, match=rf"cache_leftpad\[1\] is {padding[1]}"):
        flash_attn_with_kvcache(
            q, *caches, q, q, cache_seqlens=3, cache_leftpad=torch.tensor(padding)
        )
    assert not caches.any()
