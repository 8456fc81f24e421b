"""Attention sinks and ALiBi against float64, on every path that a result can take."""

import math

import pytest
import torch

from pagedkv.attention import fmha, paged_decode, paged_prefill
from pagedkv.errors import InvalidArgumentError
from tests.attention.reference import FP8, assert_close, attention, make_batch, make_plan


def make_options(names, device, num_heads, batch_size):
    options = {
        # One head has no sink, and in one it outweighs all the keys.
        "sinks": torch.tensor([3.0, -math.inf, 6.0, -1.0]).repeat(num_heads)[:num_heads],
        "alibi_slopes": 2 ** -torch.linspace(0, 8, batch_size * num_heads).view(batch_size, -1),
    }
    return {name: options[name].to(device) for name in names}


BOTH = ["sinks", "alibi_slopes"]
each_and_both = pytest.mark.parametrize("names", [BOTH[:1], BOTH[1:], BOTH], ids="+".join)


@each_and_both
@pytest.mark.parametrize("num_splits", [1, 3])
def test_decode(device, backend, names, num_splits):
    batch = make_batch(device, [150, 0, 3])
    options = make_options(names, device, 4, 3)
    result = paged_decode(
        *batch.decode, backend=backend, num_splits=num_splits, return_lse=True, **options
    )
    assert_close(result, batch.expected(**options))


@pytest.mark.parametrize(
    ("shape", "others"),
    [
        ({"heads": (4, 4)}, {"window": 70, "soft_cap": 2.0}),
        ({"heads": (2, 1), "kv_dtype": FP8}, {"k_scale": 0.5, "v_scale": 2.0}),
        ({"heads": (2, 1), "dims": (576, 512), "mla": True}, {}),
    ],
    ids=["window and soft cap", "fp8", "mla"],
)
def test_planned_decode_with_other_options(device, backend, half, shape, others):
    batch = make_batch(device, [130, 9], dtype=half, **shape)
    plan = make_plan(batch, window=others.get("window"))
    plan.update(batch.block_tables, batch.seq_lens)
    for factor in (1, 0.5):  # a repeated call must not keep the first one's values
        options = make_options(BOTH, device, batch.q.shape[1], 2)
        options = {name: factor * value for name, value in options.items()} | others
        result = paged_decode(*batch.decode, plan=plan, backend=backend, return_lse=True, **options)
        assert_close(result, batch.expected(**options))


@each_and_both
@pytest.mark.parametrize("others", [{}, {"causal": False}, {"window": 90}], ids=str)
def test_long_short_and_empty_prefill_rows(device, backend, names, others):
    batch = make_batch(device, [200, 90, 0], [20, 3, 1], heads=(2, 1), dtype=torch.bfloat16)
    options = make_options(names, device, 2, 3) | others
    result = paged_prefill(*batch.prefill, backend=backend, return_lse=True, **options)
    assert_close(result, batch.expected(**options))


def test_dense_with_one_slope_a_head_and_no_log_sum_exp(device, backend):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(1, 4, n, 32, generator=generator).to(device) for n in (12, 70, 70))
    options = make_options(BOTH, device, 4, 1) | {"causal": True, "query_offset": -2}
    options["alibi_slopes"] = options["alibi_slopes"][0]
    expected, _ = attention(*(x[0].transpose(0, 1) for x in (q, k, v)), **options)
    out = fmha(q, k, v, backend=backend, **options)
    torch.testing.assert_close(out[0].transpose(0, 1), expected.float(), atol=2e-5, rtol=2e-5)


def test_an_empty_cache_leaves_the_sink(device, backend):
    batch = make_batch(device, [0])
    q, k_cache, v_cache, tables, seq_lens = batch.decode
    options = make_options(["sinks"], device, 4, 1)
    result = paged_decode(
        q, k_cache, v_cache, tables[:, :0], seq_lens, backend=backend, return_lse=True, **options
    )
    assert_close(result, batch.expected(**options))


def test_under_torch_compile(device):
    batch = make_batch(device, [20, 3])
    options = make_options(BOTH, device, 4, 2)
    compiled = torch.compile(paged_decode, fullgraph=True, backend="aot_eager")
    assert_close(compiled(*batch.decode, return_lse=True, **options), batch.expected(**options))


@pytest.mark.parametrize("name", BOTH)
@pytest.mark.parametrize(
    "value", [0.5, [0.5] * 4, torch.ones(3), torch.ones(3, 4), torch.ones(4).long()], ids=str
)
def test_bad_values_are_refused_by_name(name, value):
    with pytest.raises(InvalidArgumentError, match=name):
        paged_decode(*make_batch("cpu", [5, 5]).decode, **{name: value})
