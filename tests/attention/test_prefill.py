"""`paged_prefill` and `fmha` against float64."""

import pytest
import torch

from pagedkv.attention import fmha, paged_prefill
from pagedkv.attention.backends import hopper_choice
from tests.attention.reference import FP8, assert_close, attention, make_batch

# A chunk on cached keys, a row with no queries, short rows, a whole prompt, a row with no keys.
MIXED = [210, 30, 300, 128, 200, 9, 0], [70, 0, 1, 3, 8, 9, 1]


@pytest.fixture(params=["torch", "triton", "portable"])
def backend(request, device, monkeypatch):
    """On a Hopper card, "triton" takes its own kernel where it can, so both get every test."""
    if request.param == "torch":
        return "torch"
    pytest.importorskip("triton")
    if request.param == "portable":
        if not hopper_choice.is_chosen(device):
            pytest.skip("the portable kernel is the default here")
        monkeypatch.setattr(hopper_choice, "is_chosen", lambda device: False)
    return "triton"


def check(batch, backend, *, hint=None, **options):
    result = paged_prefill(
        *batch.prefill, backend=backend, return_lse=True, max_query_len=hint, **options
    )
    assert_close(result, batch.expected(**options))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_mixed_batch(device, backend, dtype):
    check(make_batch(device, *MIXED, heads=(2, 1), dtype=dtype), backend)


@pytest.mark.parametrize(
    "options",
    [{"causal": False}, {"window": 4}, {"window": 100}, {"soft_cap": 2.0, "scale": 0.7}],
    ids=str,
)
def test_options(device, backend, half, options):
    check(make_batch(device, *MIXED, heads=(2, 1), dtype=half), backend, **options)


LOGITS = {
    "rising": lambda key: key / 10,
    "rising past the range of exp": lambda key: key / 2,
    "falling": lambda key: -key / 2,
    "far below zero": lambda key: key * 0 - 300,
    "one late spike": lambda key: 100.0 * (key == 290),
    "one early spike": lambda key: 100.0 * (key == 3),
}


@pytest.mark.parametrize("window", [None, 200])
@pytest.mark.parametrize("logits", LOGITS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_logits_that_move_far_along_the_row(device, backend, dtype, logits, window):
    """The kernels skip rescaling where they can, and must notice where they cannot."""
    batch = make_batch(device, [400], [130], heads=(1, 1), dims=(64, 64), dtype=dtype)
    keys = torch.arange(400, device=device)
    batch.q[..., 0] = 8  # the inverse of the scale
    batch.rows[0][0][:, 0, 0] = LOGITS[logits](keys)
    batch.k_cache[batch.block_tables[0, keys // 16], keys % 16] = batch.rows[0][0]
    check(batch, backend, hint=130, window=window)


@pytest.mark.parametrize(
    ("heads", "dims", "block_size"),
    [
        ((6, 2), (80, 80), 1),
        ((7, 1), (128, 64), 128),
        ((16, 1), (192, 128), 5),
        ((2, 2), (256, 256), None),
    ],
    ids=str,
)
def test_shapes(device, backend, half, heads, dims, block_size):
    shape = {"heads": heads, "dims": dims, "block_size": block_size}
    check(make_batch(device, [150, 70], [21, 4], dtype=half, **shape), backend)


def test_mla(device, backend, half):
    shape = {"heads": (4, 1), "dims": (576, 512), "mla": True}
    check(make_batch(device, [50, 40], [12, 2], dtype=half, **shape), backend)


def test_fp8_cache(device, backend, half):
    batch = make_batch(device, [150, 70], [21, 4], dtype=half, kv_dtype=FP8)
    check(batch, backend, k_scale=0.5, v_scale=2.0)


def test_queries_before_the_first_key_see_nothing(device, backend, half):
    check(make_batch(device, [5, 2], [20, 4], heads=(2, 1), dtype=half), backend)


@pytest.mark.parametrize("hint", [1, 12, 1000])
def test_a_wrong_hint_changes_nothing(device, backend, half, hint):
    check(make_batch(device, [90, 40], [22, 2], heads=(2, 1), dtype=half), backend, hint=hint)


@pytest.mark.parametrize(("longest", "hint"), [(1, 1), (2, 2), (4, 3), (8, 2), (13, 4)])
@pytest.mark.parametrize("options", [{}, {"window": 50}], ids=str)
def test_short_rows_whose_kv_heads_share_a_tile(device, backend, half, longest, hint, options):
    """A hint that is too low has the row's workers share its queries in place of its keys."""
    batch = make_batch(device, [400, 0, 20], [longest, longest, 1], heads=(12, 4), dtype=half)
    check(batch, backend, hint=hint, **options)


@pytest.mark.parametrize("hint", [None, 2, 20])
def test_tokens_after_the_last_row_give_zeros(device, backend, half, hint):
    batch = make_batch(device, [40, 9], [12, 1], heads=(2, 1), dtype=half)
    expected = batch.expected()
    batch.q = torch.cat([batch.q, batch.q.new_full((27, 2, 32), torch.nan)])
    out = torch.full_like(batch.q, torch.nan)
    options = {"backend": backend, "return_lse": True, "max_query_len": hint}
    _, lse = paged_prefill(*batch.prefill, out=out, **options)
    assert_close((out[:13], lse[:13]), expected)
    assert not out[13:].any()
    assert lse[13:].isneginf().all()


def test_tokens_before_the_first_row_give_zeros(device, backend, half):
    batch = make_batch(device, [40, 9], [12, 1], heads=(2, 1), dtype=half)
    expected, padding = batch.expected(), batch.q.new_full((3, 2, 32), torch.nan)
    batch.q, batch.query_starts = torch.cat([padding, batch.q, padding]), batch.query_starts + 3
    out = torch.full_like(batch.q, torch.nan)
    _, lse = paged_prefill(*batch.prefill, out=out, backend=backend, return_lse=True)
    assert_close((out[3:16], lse[3:16]), expected)
    assert not out[[0, 1, 2, 16, 17, 18]].any()


def test_autocast_does_not_round_float32(device, backend):
    batch = make_batch(device, [40, 9], [12, 1], heads=(2, 1))
    with torch.autocast(device.type, dtype=torch.bfloat16):
        result = paged_prefill(*batch.prefill, backend=backend, return_lse=True)
    assert_close(result, batch.expected())


def check_dense(device, backend, dtype, lengths, *, heads=(4, 2), dims=(32, 32), **options):
    torch.manual_seed(0)
    q = torch.randn(2, heads[0], lengths[0], dims[0]).to(device, dtype)
    k, v = (torch.randn(2, heads[1], lengths[1], dim).to(device, dtype) for dim in dims)
    out, lse = fmha(q, k, v, backend=backend, return_lse=True, **options)
    for row in range(2):
        operands = (x[row].transpose(0, 1) for x in (q, k, v))
        expected = attention(*operands, **{"causal": False, **options})
        assert_close((out[row].transpose(0, 1), lse[row].T), expected)


@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ((37, 150), {}),
        ((3, 128), {"causal": True}),
        ((70, 20), {"causal": True}),
        ((40, 150), {"causal": True, "query_offset": 0}),
        ((40, 90), {"causal": True, "query_offset": -5}),
        ((40, 90), {"causal": True, "query_offset": 70, "window": 8}),
        ((9, 90), {"causal": True, "query_offset": 2**30, "window": 2**30}),
        ((5, 0), {}),
    ],
    ids=str,
)
def test_dense(device, backend, half, lengths, options):
    check_dense(device, backend, half, lengths, **options)


def test_dense_in_true_float32_with_narrower_values(device, backend):
    check_dense(device, backend, torch.float32, (33, 70), heads=(1, 1), dims=(192, 128))
