"""What can be checked without the card: which calls are taken, and that the kernel compiles."""

import pytest
import torch

from pagedkv.attention.backends import triton_backend
from pagedkv.attention.launch import hopper_prefill
from tests.attention.hopper.calls import RAGGED, dense_call, paged_call
from tests.offline import compiled_kernels

pytest.importorskip("triton")


@pytest.fixture
def call():
    return paged_call([(20, 40)], device="cpu")


def test_takes_paged_and_dense_calls(call):
    assert hopper_prefill.supports(call)
    assert hopper_prefill.supports(dense_call(1, 5, 9, device="cpu"))


DECLINED = {
    "float32": lambda call: {"q": call.q.float()},
    "fp8": lambda call: {"k_cache": call.k_cache.to(torch.float8_e4m3fn)},
    "scaled cache": lambda call: {"v_scale": 2.0},
    "negative scale": lambda call: {"scale": -1.0},
    "decode": lambda call: {"query_starts": None},
    "far offset": lambda call: {"query_offset": 2**31},
    "small blocks": lambda call: {"k_cache": call.k_cache[:, :4]},
    "misaligned": lambda call: {"q": call.q[..., 4:68]},
    "ragged head": lambda call: {"out": call.out[..., :100]},
    "spread head": lambda call: {"v_cache": call.v_cache[..., ::2]},
    "wide head": lambda call: {"q": call.q.repeat(1, 1, 5)},
    "broadcast": lambda call: {"q": call.q[:, :1].expand(-1, 8, -1)},
    "no tokens": lambda call: {"q": call.q[:0]},
}


@pytest.mark.parametrize("change", DECLINED)
def test_declines(call, change):
    assert not hopper_prefill.supports(call._replace(**DECLINED[change](call)))


def launches():
    # The choice of kernels on this card, and all that a call then launches
    triton_backend.prefill(paged_call(RAGGED, device="cpu", window=4, soft_cap=2.0))
    hopper_prefill.run(paged_call(RAGGED, device="cpu", dims=(256, 256)), min_queries=1)
    per_head = {"sinks": torch.ones(8), "alibi_slopes": torch.ones(8).expand(len(RAGGED), 8)}
    call = paged_call(RAGGED, device="cpu", dims=(512, 512), **per_head)
    hopper_prefill.run(call, min_queries=1)
    hopper_prefill.run(dense_call(2, 3, 128, device="cpu"), min_queries=1)


@pytest.mark.sm_90
def test_compiles_and_fits_shared_memory():
    names = compiled_kernels("sm_90", "tests.attention.hopper.test_hopper_support:launches")
    assert names >= {"plan_prefill", "hopper_prefill", "merge_parts"}
    assert "ragged_kernel" not in names
