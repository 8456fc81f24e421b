"""What can be checked without the card: which MLA calls are taken, and that the kernel compiles."""

import pytest
import torch

from pagedkv.attention.call import Call, Splitting
from tests.attention.reference import FP8, make_batch
from tests.offline import compiled_kernels

pytest.importorskip("triton")
from pagedkv.attention.launch import hopper_mla, split_kv


def make_call(**options):
    mla_shape = {"heads": (16, 1), "dims": (576, 512), "mla": True, "dtype": torch.bfloat16}
    batch = make_batch("cpu", [40, 5], **mla_shape | options)
    out = batch.q.new_empty(*batch.q.shape[:2], batch.v_cache.shape[3])
    return Call(*batch.decode, None, out, torch.empty(out.shape[:2]), 0.1)


@pytest.mark.parametrize(
    "options",
    [{}, {"heads": (128, 1)}, {"block_size": 48}, {"block_size": None}, {"dtype": torch.float16}],
)
def test_takes(options):
    assert hopper_mla.supports(make_call(**options))


DECLINED = {
    "float32": lambda _: make_call(dtype=torch.float32),
    "fp8": lambda _: make_call(kv_dtype=FP8),
    "separate values": lambda _: make_call(mla=False),
    "narrow values": lambda _: make_call(dims=(576, 256)),
    "narrow keys": lambda _: make_call(dims=(512, 512)),
    "two KV heads": lambda _: make_call(heads=(16, 2)),
    "small blocks": lambda _: make_call(block_size=8),
    "prefill": lambda call: call._replace(query_starts=torch.arange(3)),
    "window": lambda call: call._replace(window=4),
    "soft cap": lambda call: call._replace(soft_cap=30.0),
    "scaled keys": lambda call: call._replace(k_scale=torch.ones(())),
    "scaled values": lambda call: call._replace(v_scale=2.0),
    "negative scale": lambda call: call._replace(scale=-1.0),
    "misaligned": lambda call: call._replace(q=call.q.repeat(1, 1, 2)[..., 4:580]),
    "spread head": lambda call: call._replace(q=call.q.repeat(1, 1, 2)[..., ::2]),
}


@pytest.mark.parametrize("change", DECLINED)
def test_declines(change):
    assert not hopper_mla.supports(DECLINED[change](make_call()))


def launches():
    split_kv.decode(make_call(heads=(128, 1)), Splitting(num_splits=1), hopper=True)
    per_head = {"sinks": torch.ones(16), "alibi_slopes": torch.ones(2, 16)}
    split_kv.decode(make_call()._replace(**per_head), Splitting(num_splits=1), hopper=True)
    contiguous = make_call(block_size=None, dtype=torch.float16)._replace(lse=None)
    split_kv.decode(contiguous, Splitting(num_splits=1), hopper=True)


@pytest.mark.sm_90
def test_compiles_and_fits_shared_memory():
    names = compiled_kernels("sm_90", "tests.attention.hopper.test_hopper_mla_support:launches")
    assert names == {"split_evenly_kernel", "mla_split_kernel"}
