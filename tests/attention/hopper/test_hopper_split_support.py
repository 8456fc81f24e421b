"""Without the card: which calls the split kernel takes, and that it compiles."""

import pytest
import torch

from pagedkv.attention.call import Splitting
from tests.attention.hopper.calls import paged_call
from tests.offline import compiled_kernels

pytest.importorskip("triton")
from pagedkv.attention.launch import hopper_split, split_kv


def decode_call(**options):
    call = paged_call([(1, 40)] * 2, device="cpu", **options)
    return call._replace(q=call.q[:2], query_starts=None)


@pytest.mark.parametrize(
    "options", [{}, {"dims": (64, 64)}, {"block_size": 48}, {"dtype": torch.float16}]
)
def test_takes(options):
    assert hopper_split.supports(decode_call(**options))


DECLINED = {
    "float32": lambda _: decode_call(dtype=torch.float32),
    "fp8": lambda call: call._replace(k_cache=call.k_cache.to(torch.float8_e4m3fn)),
    "other heads": lambda _: decode_call(dims=(96, 96)),
    "narrow values": lambda _: decode_call(dims=(128, 64)),
    "values in keys": lambda call: call._replace(v_cache=call.k_cache),
    "small blocks": lambda _: decode_call(block_size=8),
    "scaled keys": lambda call: call._replace(k_scale=torch.ones(())),
    "scaled values": lambda call: call._replace(v_scale=2.0),
    "negative scale": lambda call: call._replace(scale=-1.0),
    "misaligned": lambda call: call._replace(q=call.q.repeat(1, 1, 2)[..., 1:129]),
    "spread output": lambda call: call._replace(out=call.out.repeat(1, 1, 2)[..., ::2]),
}


@pytest.mark.parametrize("change", DECLINED)
def test_declines(change):
    assert not hopper_split.supports(DECLINED[change](decode_call()))


def launches():
    split_kv._decode(decode_call(heads=(32, 8)), Splitting(num_splits=1), "hopper")
    split_kv.short_rows(paged_call([(4, 40)], heads=(32, 8), device="cpu"), 4, hopper=True)
    options = {"sinks": torch.ones(7), "alibi_slopes": torch.ones(1, 7), "soft_cap": 2.0}
    call = paged_call([(4, 40)], heads=(7, 1), dims=(64, 64), device="cpu", window=9, **options)
    split_kv.short_rows(call._replace(block_tables=None), 4, hopper=True)


@pytest.mark.sm_90
def test_compiles_and_fits_shared_memory():
    names = compiled_kernels("sm_90", "tests.attention.hopper.test_hopper_split_support:launches")
    assert "hopper_split" in names
    assert "split_kernel" not in names
