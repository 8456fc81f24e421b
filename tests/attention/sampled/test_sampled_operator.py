"""Shapes, options, mixed batches, bad arguments and tracing."""

import dataclasses
import math

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from pagedkv.attention import paged_decode, sampled_decode
from pagedkv.attention.sampled import SampledAttention, exact_lengths, sample_long_rows
from pagedkv.errors import BackendError, InvalidArgumentError
from tests.attention.reference import FP8, assert_close, make_batch
from tests.attention.sampled.draws import assert_draws_like_torch, relative_error, sample, seeds_for
from tests.offline import PORTABLE, compiled_kernels

CASES = {
    "float32": ([300, 0, 1, 129], {"heads": (2, 1), "dtype": torch.float32}, {}),
    "contiguous": ([140, 0], {"heads": (4, 4), "block_size": None}, {"scale": 0.3}),
    "group 3, odd sizes": ([140], {"heads": (6, 2), "dims": (80, 48), "block_size": 5}, {}),
    "a group of two programs": ([40], {"heads": (17, 1), "dtype": torch.float32}, {}),
    "mla": ([40], {"heads": (2, 1), "dims": (576, 512), "mla": True}, {}),
    "window": ([300, 3], {"heads": (2, 1), "block_size": 1}, {"window": 131, "soft_cap": 1.5}),
    "fp8": ([140], {"heads": (2, 2), "kv_dtype": FP8}, {"k_scale": 2.0, "v_scale": 0.25}),
}


@pytest.mark.parametrize("case", CASES)
def test_torch_nears_exact_attention_at_the_largest_budget(device, half, method, case):
    seq_lens, shape, options = CASES[case]
    batch = make_batch(device, seq_lens, **{"dtype": half} | shape)
    result = sample(batch, method, "torch", 2**16, return_lse=True, **options)
    # Each key's weight is off by up to one sample.
    assert_close(result, batch.expected(**options), half, noise=max(seq_lens) / 2**16 / 2)


@pytest.mark.parametrize("case", CASES)
def test_triton_draws_as_torch_does(device, half, method, case):
    pytest.importorskip("triton")
    seq_lens, shape, options = CASES[case]
    batch = make_batch(device, seq_lens, **{"dtype": half} | shape)
    result = sample(batch, method, "triton", return_lse=True, **options)
    assert_draws_like_torch(result, batch, method, **options)


def test_views_and_scales_on_the_device(device, backend, method):
    batch = make_batch(device, [70, 9], heads=(2, 1))
    seeds = torch.tensor([[-3, 0], [4, 0]], device=device, dtype=torch.int32)[:, 0]
    expected = sample(batch, method, backend, seeds=seeds.long(), k_scale=2.0, v_scale=0.5)
    batch.k_cache, batch.v_cache = torch.stack([batch.k_cache, batch.v_cache], 3).unbind(3)
    batch.q = batch.q.repeat(1, 3, 1)[:, 2:4]
    batch.block_tables, batch.seq_lens = batch.block_tables.long(), batch.seq_lens.long()
    out = batch.q.new_zeros(32, 2, 2).permute(2, 1, 0)
    k_scale, v_scale = torch.tensor([2.0, 0.5], device=device)
    options = {"seeds": seeds, "k_scale": k_scale, "v_scale": v_scale, "out": out}
    assert sample(batch, method, backend, **options) is out
    torch.testing.assert_close(out, expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_query_spoils_its_own_head_and_no_other(device, backend, method):
    batch = make_batch(device, [70, 0], heads=(2, 1))
    batch.q[:, 0] = math.nan
    out = sample(batch, method, backend)
    assert out[0, 0].isnan().all()
    assert out[0, 1].isfinite().all()
    assert not out[1].any()


def test_no_rows_and_no_keys(device, backend, method):
    batch = make_batch(device, [0, 0])
    batch.block_tables = batch.block_tables[:, :0]
    assert_close(sample(batch, method, backend, return_lse=True), batch.expected())
    batch.q, batch.block_tables, batch.seq_lens = batch.q[:0], None, batch.seq_lens[:0]
    assert sample(batch, method, backend).shape == (0, 4, 32)


@pytest.mark.parametrize(("window", "long_rows"), [(None, [0, 3]), (49, [])])
def test_rows_below_min_length_stay_exact(device, backend, method, window, long_rows):
    batch = make_batch(device, [140, 49, 0, 50], heads=(1, 1))
    settings = SampledAttention(method, 4, min_length=50)
    options = {"window": window, "backend": backend}
    lengths = exact_lengths(settings, batch.seq_lens, window)
    assert (lengths != batch.seq_lens).nonzero()[:, 0].tolist() == long_rows
    out = paged_decode(*batch.decode[:4], lengths, window=window, backend="torch")
    sample_long_rows(settings, out, *batch.decode, seeds=seeds_for(batch), layer=2, **options)
    expected = batch.expected(window=window)[0]
    expected[long_rows] = sample(batch, method, "torch", 4, layer=2)[long_rows].double()
    assert relative_error(out, expected) < 1e-5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"method": "exact"}, "method must be 'prop' or 'flash'"),
        ({"num_samples": 0}, "num_samples must be an integer from 1 to 65,536"),
        ({"num_samples": 2**16 + 1}, "num_samples"),
        ({"num_samples": 1.5}, "num_samples"),
        ({"layer": -1}, "layer"),
        ({"seeds": 7}, "seeds must be a tensor"),
        ({"seeds": torch.zeros(2)}, "seeds must be torch.int32 or torch.int64"),
        ({"seeds": torch.arange(3)}, r"seeds must have shape \[2\]"),
        ({"seq_lens": torch.tensor([5, 500])}, r"seq_lens\[1\] is 500"),
        ({"seq_lens": torch.tensor([5, 17]), "validate": True}, "block_tables"),
        ({"q": torch.zeros(3, 4, 32)}, "seq_lens must have shape"),
        ({"window": 0}, "window"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    names = ("q", "k_cache", "v_cache", "block_tables", "seq_lens")
    arguments = dict(zip(names, make_batch("cpu", [5, 9]).decode, strict=True))
    with pytest.raises(InvalidArgumentError, match=message):
        sampled_decode(**arguments | {"num_samples": 4, "seeds": torch.arange(2)} | changes)


def test_a_back_end_without_sampling_says_so():
    with pytest.raises(BackendError, match="'flashinfer' has no sampled decode"):
        sample(make_batch("cpu", [5]), "prop", "flashinfer")


@pytest.mark.parametrize("changes", [{"method": None}, {"num_samples": True}, {"min_length": -1}])
def test_bad_settings_are_named(changes):
    with pytest.raises(InvalidArgumentError, match=next(iter(changes))):
        dataclasses.replace(SampledAttention(), **changes)


def test_tracers_see_one_custom_op(device):
    batch = make_batch(device, [40, 7], heads=(2, 1))
    inputs = (*(each.nan_to_num() for each in batch.decode), seeds_for(batch))

    def step(q, k_cache, v_cache, tables, seq_lens, seeds):
        options = {"num_samples": 8, "seeds": seeds, "layer": 3, "k_scale": 2.0, "return_lse": True}
        return sampled_decode(q * 2, k_cache, v_cache, tables, seq_lens, **options)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*inputs), step(*inputs))

    calls = []

    class Recorder(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if str(target).startswith("pagedkv."):
                calls.append((target, args, kwargs))
            return super().call_function(target, args, kwargs)

    Recorder(make_fx(step, tracing_mode="fake")(*inputs)).run(*inputs)
    [call] = calls
    torch.library.opcheck(*call)


@pytest.mark.parametrize("target", PORTABLE)
def test_every_kernel_compiles(target):
    pytest.importorskip("triton")
    compiled = compiled_kernels(target, "tests.attention.sampled.launches:every_kernel")
    assert compiled == {"weigh_kernel", "draw_kernel", "flash_kernel", "join_kernel"}
