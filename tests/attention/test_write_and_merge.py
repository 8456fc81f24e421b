import pytest
import torch

from pagedkv.attention import merge_states, paged_decode, write_kv
from pagedkv.errors import InvalidArgumentError
from tests.attention.reference import FP8, assert_close, attention


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_write_touches_only_its_slots(device, backend, dtype):
    fused = torch.randn(4, 3, 80 + 24).to(device, dtype)
    k, v = fused[..., :80], fused[..., 80:]
    k_cache = torch.zeros(3, 3, 5, 80, dtype=dtype, device=device).transpose(1, 2)
    v_cache = torch.zeros(3, 5, 3, 24, dtype=dtype, device=device)
    write_kv(k, v, k_cache, v_cache, torch.tensor([7, -1, 0, 13], device=device), backend=backend)
    for new, cache in ((k, k_cache), (v, v_cache)):
        expected = torch.zeros_like(cache).flatten(0, 1)
        expected[[7, 0, 13]] = new[[0, 2, 3]]
        assert torch.equal(cache.flatten(0, 1), expected)


def test_mla_stores_only_the_keys(device, backend):
    k, cache = torch.randn(1, 1, 48, device=device), torch.zeros(1, 2, 1, 48, device=device)
    slots = torch.tensor([1], device=device)
    write_kv(k, -k[..., :32], cache, cache[..., :32], slots, backend=backend)
    assert torch.equal(cache[0, 1], k[0])


def test_mla_values_have_the_scale_of_the_keys(device, backend):
    k, cache = torch.randn(1, 1, 48, device=device), torch.zeros(1, 2, 1, 48, device=device)
    caches, slots = (cache, cache[..., :32]), torch.tensor([0], device=device)
    options = {"k_scale": 0.5, "backend": backend}
    write_kv(k, k[..., :32], *caches, slots, **options)
    torch.testing.assert_close(paged_decode(k, *caches, None, slots + 1, **options), k[..., :32])
    with pytest.raises(InvalidArgumentError, match="v_scale must equal k_scale"):
        write_kv(k, k[..., :32], *caches, slots, v_scale=2.0, **options)


def test_fp8_is_scaled_and_saturates(device, backend):
    new = torch.tensor([[[1.0, -3.0, 1e6, -torch.inf]]], device=device)
    k_cache, v_cache = torch.zeros(2, 1, 1, 1, 4, device=device).to(FP8)
    scales = {"k_scale": 2.0, "v_scale": torch.tensor(0.25, device=device)}
    slots = torch.tensor([0], device=device)
    write_kv(new, new, k_cache, v_cache, slots, backend=backend, **scales)
    assert k_cache.float().flatten().tolist() == [0.5, -1.5, 448, -448]
    assert v_cache.float().flatten().tolist() == [4, -12, 448, -448]


def test_merged_parts_equal_the_whole(device, backend):
    q, k, v = (torch.randn(length, 3, 24, device=device) for length in (2, 60, 60))
    parts = [attention(q, *kv, causal=False) for kv in zip(k.split(11), v.split(11), strict=True)]
    outs, lses = (torch.stack(results).float() for results in zip(*parts, strict=True))
    assert_close(merge_states(outs, lses, backend=backend), attention(q, k, v, causal=False))


def test_empty_parts_weigh_nothing(device, backend):
    outs = torch.tensor([[[torch.nan], [torch.inf]], [[2.0], [torch.nan]]], device=device)
    lses = torch.tensor([[-torch.inf, -torch.inf], [-900.0, -torch.inf]], device=device)
    out, lse = merge_states(outs, lses, backend=backend)
    assert out.tolist() == [[2.0], [0.0]]
    assert lse.tolist() == [pytest.approx(-900), -torch.inf]
