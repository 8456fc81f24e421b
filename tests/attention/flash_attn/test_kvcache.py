import pytest
import torch

from pagedkv.attention.flash_attn import flash_attn_with_kvcache
from tests.attention.flash_attn import definition
from tests.attention.flash_attn.definition import angles, assert_same, random
from tests.attention.reference import TOLERANCE, make_batch

pytestmark = pytest.mark.usefixtures("each_backend")


def attend(q, batch, **options):
    options = {"cache_seqlens": batch.seq_lens, "block_table": batch.block_tables} | options
    caches = batch.k_cache, batch.v_cache
    return flash_attn_with_kvcache(q, *caches, return_softmax_lse=True, **options)


def stored(batch, row, length):
    """The first `length` keys and values of a row, as they now are in the cache."""
    keys, size = torch.arange(length, device=batch.q.device), batch.k_cache.shape[1]
    blocks = row if batch.block_tables is None else batch.block_tables[row, keys // size]
    return batch.k_cache[blocks, keys % size], batch.v_cache[blocks, keys % size]


@pytest.mark.parametrize(
    ("num_queries", "options"),
    [
        (1, {}),
        (1, {"window_size": (4, 7), "softcap": 3.0, "softmax_scale": 0.3}),
        (3, {"causal": True}),
        (3, {"window_size": [4, 1]}),
    ],
)
def test_a_paged_cache_with_small_pages(device, half, num_queries, options):
    batch = make_batch(device, [70, 0, 2], dtype=half)
    q = random(batch.q, 3, num_queries, 4, 32)
    assert_same(attend(q, batch, **options), definition.batched(q, batch.rows, **options))


@pytest.mark.parametrize("num_splits", [1, 3])
def test_splits_do_not_change_the_result(device, half, num_splits):
    batch = make_batch(device, [70, 0, 1], dtype=half)
    q = batch.q[:, None]
    assert_same(attend(q, batch, num_splits=num_splits), definition.batched(q, batch.rows))


@pytest.mark.parametrize(("cache_seqlens", "length"), [(5, 5), (None, 9)])
def test_one_length_for_all_rows_of_a_larger_cache(device, half, cache_seqlens, length):
    like = torch.empty(0, dtype=half, device=device)
    q, (k, v) = random(like, 2, 1, 4, 32), random(like, 2, 3, 9, 2, 32)
    result = flash_attn_with_kvcache(q, k, v, cache_seqlens=cache_seqlens, return_softmax_lse=True)
    assert_same(result, definition.batched(q, zip(k[:2, :length], v[:2, :length], strict=True)))
    assert torch.equal(flash_attn_with_kvcache(q, k, v, cache_seqlens=cache_seqlens), result[0])


@pytest.mark.parametrize(
    ("block_size", "num_queries", "num_new", "pairs", "interleaved", "options"),
    [
        (16, 1, 1, 0, True, {}),
        (16, 1, 1, 16, False, {}),
        (16, 3, 3, 8, True, {"causal": True}),
        (16, 3, 2, 8, True, {"window_size": (4, 1)}),
        (16, 2, 0, 8, True, {"causal": True}),
        (None, 2, 3, 12, False, {}),
    ],
)
def test_new_keys_are_rotated_and_stored(
    device, half, block_size, num_queries, num_new, pairs, interleaved, options
):
    old_lens = [15, 0, 40]  # the first row's new keys cross into another page
    batch = make_batch(device, [n + num_new for n in old_lens], block_size=block_size, dtype=half)
    fused = random(batch.q, 3, 3, 8, 32)
    q, k, v = fused[:, :num_queries, :4], fused[:, :num_new, 4:6], fused[:, :num_new, 6:]
    cos, sin = angles(q, 100, pairs) if pairs else (None, None)
    lengths = batch.seq_lens - num_new
    before = [x.clone() for x in (fused, lengths, batch.k_cache)]

    result = attend(
        q, batch, k=k, v=v, rotary_cos=cos, rotary_sin=sin, rotary_interleaved=interleaved,
        cache_seqlens=lengths, **options,
    )  # fmt: skip

    queries, rows = [], []
    for row, length in enumerate(old_lens):
        new_q, new_k = q[row], k[row]
        if pairs:
            at = [length + i * bool(options) for i in range(num_queries)]
            new_q = definition.rotate(new_q, at, cos, sin, interleaved)
            new_k = definition.rotate(
                new_k, [*range(length, length + num_new)], cos, sin, interleaved
            )
        old_k, old_v = (x[:length] for x in batch.rows[row])
        queries.append(new_q)
        rows.append((torch.cat([old_k, new_k]), torch.cat([old_v, v[row]])))
        found = stored(batch, row, length + num_new)
        torch.testing.assert_close(found, rows[-1], atol=TOLERANCE[half], rtol=TOLERANCE[half])
    assert_same(result, definition.batched(queries, rows, **options))
    assert torch.equal(fused, before[0])
    assert torch.equal(lengths, before[1])
    assert torch.equal(batch.k_cache.isnan(), before[2].isnan())  # no unused slot was written


def test_cache_batch_idx_chooses_the_rows_to_write_and_read(device, half):
    like = torch.empty(0, dtype=half, device=device)
    q, (k, v) = random(like, 2, 1, 4, 32), random(like, 2, 2, 1, 2, 32)
    caches = random(like, 2, 4, 9, 2, 32)
    expected, rows = caches.clone(), torch.tensor([3, 1], device=device)
    expected[:, rows, 6] = torch.stack([k, v])[:, :, 0]
    result = flash_attn_with_kvcache(
        q, *caches, k, v, cache_seqlens=6, cache_batch_idx=rows, return_softmax_lse=True
    )
    assert torch.equal(caches, expected)
    assert_same(result, definition.batched(q, expected[:, rows, :7].transpose(0, 1)))


@pytest.mark.parametrize("appends", [False, True])
def test_padding_rows_write_nothing_and_give_zeros(device, half, appends):
    batch = make_batch(device, [0, 0], dtype=half)
    batch.block_tables.fill_(-1)
    k, v = random(batch.q, 2, 2, 1, 2, 32) if appends else (None, None)
    out, lse = attend(batch.q[:, None], batch, k=k, v=v)
    assert not out.any()
    assert lse.isposinf().all()
    assert batch.k_cache.isnan().all()
    assert batch.v_cache.isnan().all()


def test_a_full_row_is_never_written_past_its_end(device, half, backend):
    like = torch.empty(0, dtype=half, device=device)
    q, new, caches = (
        random(like, 2, 1, 4, 32),
        random(like, 2, 1, 2, 32),
        like.new_zeros(2, 2, 9, 2, 32),
    )
    lengths = torch.tensor([9, 3], dtype=torch.int32, device=device)
    if backend == "torch" and device.type == "cpu":
        with pytest.raises(ValueError, match=r"lens\[0\] is 10"):
            flash_attn_with_kvcache(q, *caches, new, new, cache_seqlens=lengths)
    else:
        out = flash_attn_with_kvcache(q, *caches, new, new, cache_seqlens=lengths)
        assert not out[0].any()
        assert torch.equal(caches[0, 1, 3], new[1, 0])
        caches[:, 1, 3] = 0
    assert not caches.any()
