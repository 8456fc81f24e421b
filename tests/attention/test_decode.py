"""`paged_decode` against float64, on caches that hold NaN wherever they are unused."""

import pytest
import torch

from pagedkv.attention import paged_decode
from tests.attention.reference import FP8, assert_close, make_batch

RAGGED = [700, 0, 1, 17, 260]


def check(batch, backend, *, splits=None, **options):
    result = paged_decode(
        *batch.decode, backend=backend, return_lse=True, num_splits=splits, **options
    )
    assert_close(result, batch.expected(**options))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_dtypes(device, backend, dtype):
    check(make_batch(device, RAGGED, dtype=dtype), backend)


@pytest.mark.parametrize(
    ("heads", "dims"),
    [
        ((4, 4), (64, 64)),
        ((8, 1), (256, 256)),
        ((6, 2), (80, 80)),
        ((5, 1), (96, 96)),
        ((14, 2), (128, 64)),
        ((16, 1), (192, 128)),
        ((71, 1), (40, 24)),
    ],
    ids=str,
)
def test_head_shapes(device, backend, half, heads, dims):
    check(make_batch(device, [300, 3], heads=heads, dims=dims, dtype=half), backend)


@pytest.mark.parametrize("block_size", [1, 5, 256, None])
def test_block_sizes(device, backend, half, block_size):
    check(make_batch(device, [300, 0, 9], block_size=block_size, dtype=half), backend)


@pytest.mark.parametrize("splits", [1, 3, 8, 20, 40])
def test_fixed_splits_with_empty_parts(device, backend, half, splits):
    check(make_batch(device, [1, 0, 330], heads=(2, 1), dtype=half), backend, splits=splits)


def test_many_rows_share_a_program_between_more_heads(device, backend, half):
    check(make_batch(device, [row % 3 for row in range(130)], heads=(4, 4), dtype=half), backend)


def test_more_parts_than_a_reduce_tile(device, backend, half):
    check(make_batch(device, [150], heads=(1, 1), dtype=half), backend, splits=130)


@pytest.mark.parametrize("window", [1, 4, 200])
def test_keys_outside_the_window_are_not_read(device, backend, half, window):
    batch = make_batch(device, [500, 3, 0], block_size=1, dtype=half)
    outside = batch.block_tables[0, : 500 - window]
    batch.k_cache[outside] = batch.v_cache[outside] = torch.nan
    outside[:] = 2**30
    check(batch, backend, window=window)


@pytest.mark.parametrize(
    "options", [{"soft_cap": 1.5}, {"soft_cap": 1e4}, {"scale": 0.0}, {"scale": -3.0}], ids=str
)
def test_score_options(device, backend, options):
    check(make_batch(device, [150, 2]), backend, **options)


@pytest.mark.parametrize(("heads", "shared"), [(4, True), (16, False), (128, True)])
def test_mla(device, backend, half, heads, shared):
    shape = {"heads": (heads, 1), "dims": (576, 512), "mla": shared}
    check(make_batch(device, [150, 0, 3], dtype=half, **shape), backend)


def test_mla_does_not_depend_on_the_block_size(device, backend, half):
    shape = {"heads": (8, 1), "dims": (576, 512), "mla": True, "dtype": half}
    batch = make_batch(device, [130, 20], **shape)
    slots = batch.block_tables[:, :9, None] % 1000 * 16 + torch.arange(16, device=device)
    tokens = batch.k_cache.view(-1, 1, 1, 576)
    by_token = batch.q, tokens, tokens[..., :512], slots.flatten(1), batch.seq_lens
    for arguments in (batch.decode, by_token):
        assert_close(paged_decode(*arguments, backend=backend, return_lse=True), batch.expected())


def test_values_that_are_a_short_view_of_the_keys(device, backend, half):
    check(make_batch(device, [90], dims=(64, 48), mla=True, dtype=half), backend)
    check(make_batch(device, [90], dims=(64, 16), mla=True, dtype=half), backend)


@pytest.mark.parametrize("as_tensor", [False, True])
def test_fp8_cache(device, backend, half, as_tensor):
    batch = make_batch(device, [300, 0, 5], dtype=half, kv_dtype=FP8)
    scales = {"k_scale": 0.5, "v_scale": 3.0}
    given = (
        {k: torch.tensor([v], device=device) for k, v in scales.items()} if as_tensor else scales
    )
    result = paged_decode(*batch.decode, backend=backend, return_lse=True, **given)
    assert_close(result, batch.expected(**scales))


@pytest.mark.parametrize("size", [2.0**20, 2.0**-30])
def test_fp8_cache_with_queries_outside_the_range_of_fp16(device, backend, size):
    batch = make_batch(device, [90], dtype=torch.bfloat16, kv_dtype=FP8)
    batch.q *= size
    check(batch, backend, scale=0.2 / size)


def test_real_strides_are_used(device, backend, half):
    batch = make_batch(device, [200, 7], dtype=half)
    expected = batch.expected()
    q = torch.cat([batch.q] * 3, dim=1)[:, 4:8]
    interleaved = torch.stack([batch.k_cache, batch.v_cache], dim=-1).transpose(1, 2).contiguous()
    k_cache, v_cache = interleaved.transpose(1, 2).unbind(-1)
    tables = batch.block_tables.long().T.contiguous().T
    seq_lens = batch.seq_lens.long().repeat_interleave(2)[::2]
    room = torch.zeros(2, 4, 2, 32, dtype=half, device=device)
    result = paged_decode(
        q, k_cache, v_cache, tables, seq_lens, out=room[:, :, 1], backend=backend, return_lse=True
    )
    assert_close((room[:, :, 1], result[1]), expected)
    assert result[0].data_ptr() == room[:, :, 1].data_ptr()
    assert not room[:, :, 0].any()


def test_a_row_is_bit_identical_in_any_batch(device, backend, half):
    def first_row(seq_lens, shift):
        batch = make_batch(device, seq_lens, heads=(2, 1), dtype=half)
        batch.q[0], tables = q, batch.block_tables
        pages = tables[0, :70]
        batch.k_cache[pages], batch.v_cache[pages] = k, v
        caches = (cache.roll(shift, 0) for cache in (batch.k_cache, batch.v_cache))
        tables = (tables + shift) % len(batch.k_cache)
        options = {"backend": backend, "batch_invariant": True, "return_lse": True}
        return [x[0] for x in paged_decode(batch.q, *caches, tables, batch.seq_lens, **options)]

    q, (k, v) = torch.randn(2, 32), torch.randn(2, 70, 16, 1, 32).to(device, half)
    alone = first_row([1111], 0)
    assert all(map(torch.equal, alone, first_row([1111, 2100, 0, 5], 3)))


def test_nothing_to_do(device, backend):
    batch = make_batch(device, [0, 0])
    check(batch, backend)
    q, k_cache, v_cache, tables, seq_lens = batch.decode
    result = paged_decode(
        q, k_cache, v_cache, tables[:, :0], seq_lens, backend=backend, return_lse=True
    )
    assert_close(result, batch.expected())
    empty = paged_decode(q[:0], k_cache, v_cache, tables[:0], seq_lens[:0], backend=backend)
    assert empty.shape == (0, 4, 32)
