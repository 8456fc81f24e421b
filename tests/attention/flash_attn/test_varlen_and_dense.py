import math

import pytest
import torch
import torch.nn.functional as F

from pagedkv.attention import flash_attn
from pagedkv.attention.flash_attn import flash_attn_func, flash_attn_varlen_func
from tests.attention.flash_attn import definition
from tests.attention.flash_attn.definition import assert_same, random
from tests.attention.reference import make_batch

pytestmark = pytest.mark.usefixtures("each_backend")


def key_starts(batch):
    return F.pad(batch.seq_lens.cumsum(0, dtype=torch.int32), (1, 0))


@pytest.mark.parametrize("options", [{"causal": True}, {"window_size": (5, 2), "softcap": 3.0}])
def test_packed_keys(device, half, options):
    """Rows that cross a page, fill one, have no keys or no queries, or have more queries."""
    batch = make_batch(device, [70, 0, 64, 5, 3], [20, 2, 1, 0, 6], dtype=half)
    fused = torch.cat([torch.stack(row, dim=1) for row in batch.rows])
    fused = F.pad(fused, (0, 0, 0, 0, 0, 0, 3, 70), value=math.nan)  # tokens of no row
    result = flash_attn_varlen_func(
        batch.q, *fused.unbind(1), batch.query_starts, key_starts(batch) + 3, 20, 70,
        return_attn_probs=True, **options,
    )  # fmt: skip
    assert_same(result, definition.ragged(batch.q, batch.query_starts, batch.rows, **options))
    assert result[2].shape == (0,)


@pytest.mark.parametrize("hint", [20, 1, torch.tensor(20)])
def test_a_block_table_with_any_hint(device, half, hint):
    batch = make_batch(device, [70, 0, 3], [20, 1, 3], dtype=half)
    result = flash_attn_varlen_func(
        batch.q, batch.k_cache, batch.v_cache, batch.query_starts, key_starts(batch), hint, hint,
        causal=True, return_attn_probs=True, block_table=batch.block_tables,
    )  # fmt: skip
    assert_same(result, definition.ragged(batch.q, batch.query_starts, batch.rows, causal=True))


@pytest.mark.parametrize("keys", ["packed", "paged", "paged, without starts"])
def test_seqused_k_shortens_the_rows(device, half, keys):
    """The last query moves with the last used key, and what lies after that has no effect."""
    batch, used = make_batch(device, [70, 9, 5, 3], [4, 2, 1, 3], dtype=half), [65, 0, 5, 2]
    rows = [(k[:n], v[:n]) for (k, v), n in zip(batch.rows, used, strict=True)]
    starts = None if "without" in keys else key_starts(batch)
    k, v, table = batch.k_cache, batch.v_cache, batch.block_tables
    if keys == "packed":
        parts = [torch.stack(row) for row in batch.rows]
        for part, length in zip(parts, used, strict=True):
            part[:, length:] = math.nan
        (k, v), table = torch.cat(parts, dim=1), None
    strided = torch.tensor(used, device=device).repeat_interleave(2)[::2]
    result = flash_attn_varlen_func(
        batch.q, k, v, batch.query_starts, starts, 4, 70, causal=True, return_attn_probs=True,
        block_table=table, seqused_k=strided,
    )  # fmt: skip
    assert_same(result, definition.ragged(batch.q, batch.query_starts, rows, causal=True))
    assert strided.tolist() == used


@pytest.mark.parametrize(("num_keys", "num_rows"), [(0, 2), (4, 2), (4, 0)])
def test_a_batch_with_all_lengths_zero(device, half, num_keys, num_rows):
    q = torch.ones(4, 4, 32, dtype=half, device=device)
    k = q.new_full((num_keys, 2, 32), math.nan)
    starts = torch.zeros(num_rows + 1, dtype=torch.int32, device=device)
    out, lse, _ = flash_attn_varlen_func(
        q, k, k, starts, starts, 0, 0, causal=True, return_attn_probs=True
    )
    assert not out.any()
    assert lse.isposinf().all()


@pytest.mark.parametrize(
    ("num_queries", "num_keys", "options"),
    [
        (1, 9, {}),
        (5, 19, {}),
        (19, 5, {"causal": True, "window_size": (-1, 3)}),
        (19, 5, {"window_size": (-1, 2)}),
        (9, 19, {"window_size": (3, -1)}),
        (9, 19, {"window_size": (0, 0)}),
        (9, 19, {"window_size": (2**62, 2**62)}),
        (2, 0, {}),
    ],
)
def test_dense(device, half, num_queries, num_keys, options):
    like = torch.empty(0, dtype=half, device=device)
    q, (k, v) = random(like, 2, num_queries, 4, 32), random(like, 2, 2, num_keys, 2, 32)
    result = flash_attn_func(q, k, v, return_attn_probs=True, **options)
    assert_same(result, definition.batched(q, zip(k, v, strict=True), **options))


SCORING = {"softmax_scale": 0.3, "causal": True, "window_size": (3, 2), "softcap": 2.0}


def test_dense_packed_variants(device, half):
    like = torch.empty(0, dtype=half, device=device)
    qkv, grouped = random(like, 2, 7, 3, 2, 32), random(like, 2, 3, 4, 32)
    (q, k, v), options = qkv.unbind(2), SCORING | {"return_attn_probs": True}
    rows = list(zip(k, v, strict=True))
    result = flash_attn.flash_attn_qkvpacked_func(qkv, **options)
    assert_same(result, definition.batched(q, rows, **SCORING))
    result = flash_attn.flash_attn_kvpacked_func(grouped, qkv[:, :, 1:], **options)
    assert_same(result, definition.batched(grouped, rows, **SCORING))


def test_varlen_packed_variants(device, half):
    batch = make_batch(device, [7, 0, 2], [2, 1, 3], dtype=half)
    qkv, starts = random(batch.q, 9, 3, 2, 32), key_starts(batch)
    rows = [(row[:, 1], row[:, 2]) for row in qkv.split([7, 0, 2])]
    options = SCORING | {"return_attn_probs": True}
    result = flash_attn.flash_attn_varlen_qkvpacked_func(qkv, starts, 7, **options)
    assert_same(result, definition.ragged(qkv[:, 0], starts, rows, **SCORING))
    result = flash_attn.flash_attn_varlen_kvpacked_func(
        batch.q, qkv[:, 1:], batch.query_starts, starts, 3, 7, **options
    )
    assert_same(result, definition.ragged(batch.q, batch.query_starts, rows, **SCORING))
