import pytest
import torch

from pagedkv.engine.layers import Norm, Rope, reference

fused = pytest.importorskip("pagedkv.engine.layers.fused")

FP8 = torch.float8_e4m3fn
BLOCK_SIZE = 4
SLOTS = [5, -1, 0, 10]
both = pytest.mark.parametrize("layers", [reference, fused], ids=["reference", "kernel"])


def make_step(device, heads=4, kv_heads=2, dim=16, dtype=torch.float32, normed=True):
    """q, k and v as slices of one projection, and their Rope."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, generator=generator).to(device)

    qkv = random(len(SLOTS), heads + 2 * kv_heads, dim).to(dtype)
    angles = 100 * random(len(SLOTS), dim // 2)
    norms = [Norm(random(dim).to(dtype), 0.01) if normed else None for _ in "qk"]
    return *qkv.split([heads, kv_heads, kv_heads], dim=1), Rope(angles.cos(), angles.sin(), *norms)


def make_caches(k, dtype=None):
    """K and V interleaved in one head-major buffer, full of sevens."""
    buffer = torch.full((3, 2, k.shape[1], BLOCK_SIZE, k.shape[2]), 7.0, device=k.device)
    return buffer.to(dtype or k.dtype).transpose(2, 3).unbind(1)


def rotated(heads, rope, norm):
    """The definition, in complex float64."""
    heads = heads.double()
    if norm:
        heads = heads * (heads.square().mean(-1, keepdim=True) + norm.eps).rsqrt() * norm.weight
    turned = torch.complex(*heads.chunk(2, dim=-1)) * torch.complex(rope.cos, rope.sin)[:, None]
    return torch.cat([turned.real, turned.imag], dim=-1)


def expected_cache(values):
    cache = values.new_full((3 * BLOCK_SIZE, *values.shape[1:]), 7.0, dtype=torch.float64)
    for slot, row in zip(SLOTS, values, strict=True):
        if slot >= 0:
            cache[slot] = row
    return cache.unflatten(0, (3, BLOCK_SIZE))


@both
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "dtype", "normed", "slot_dtype"),
    [
        (4, 2, 16, torch.float32, True, torch.int32),
        (9, 3, 80, torch.float32, True, torch.int64),
        (10, 10, 6, torch.float32, False, torch.int32),
        (7, 1, 128, torch.float16, False, torch.int32),
        (16, 8, 128, torch.bfloat16, True, torch.int64),
    ],
)
def test_rotates_and_writes_only_its_slots(
    layers, device, heads, kv_heads, dim, dtype, normed, slot_dtype
):
    q, k, v, rope = make_step(device, heads, kv_heads, dim, dtype, normed)
    before = torch.cat([q, k, v], dim=1)
    k_cache, v_cache = make_caches(k)
    slots = torch.tensor(SLOTS, dtype=slot_dtype, device=device)

    out = layers.rope_and_write_kv(q, k, v, k_cache, v_cache, slots, rope, None, None)

    close = {"rtol": 2 * torch.finfo(dtype).eps, "atol": 1e-5, "check_dtype": False}
    assert out.dtype == dtype
    torch.testing.assert_close(out, rotated(q, rope, rope.q_norm), **close)
    torch.testing.assert_close(k_cache, expected_cache(rotated(k, rope, rope.k_norm)), **close)
    assert torch.equal(v_cache.double(), expected_cache(v))
    assert torch.equal(torch.cat([q, k, v], dim=1), before)


@both
@pytest.mark.parametrize("as_tensor", [False, True])
def test_fp8_cache_stores_value_over_scale_and_saturates(layers, device, as_tensor):
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        pytest.skip("this GPU has no fp8")
    q, k, v, rope = make_step(device)
    v[0, 0, :2] = torch.tensor([1e6, -1e6])
    k_cache, v_cache = make_caches(k, FP8)
    scales = [torch.tensor(s, device=device) if as_tensor else s for s in (0.002, 0.25)]
    slots = torch.tensor(SLOTS, device=device)

    layers.rope_and_write_kv(q, k, v, k_cache, v_cache, slots, rope, *scales)

    for cache, values in (k_cache, rotated(k, rope, rope.k_norm) / 0.002), (v_cache, v / 0.25):
        assert values[0].abs().max() > 448
        expected = expected_cache(values.clamp(-448, 448))
        stored = cache.double()
        if layers is fused and device.type == "cpu":
            # Triton's interpreter can drop the carry when it rounds up to a power of two.
            carries = expected.frexp().mantissa.abs() >= 31 / 32
            stored, expected = stored[~carries], expected[~carries]
        torch.testing.assert_close(stored, expected, rtol=2**-4, atol=2**-9)


@both
def test_block_offset_past_int32(layers, device):
    q, k, v, rope = make_step(device, dtype=torch.float16)
    # Only the pages that are written take memory on the host.
    buffer = torch.empty(2**31 + 2**10, dtype=torch.float16, device=device)
    shape, strides = (3, BLOCK_SIZE, 2, 16), (2**30, 32, 16, 1)
    k_cache, v_cache = (buffer.as_strided(shape, strides, start).fill_(7) for start in (0, 512))
    slots = torch.tensor(SLOTS, dtype=torch.int32, device=device)

    layers.rope_and_write_kv(q, k, v, k_cache, v_cache, slots, rope, None, None)

    assert torch.equal(v_cache.double(), expected_cache(v))
    expected = expected_cache(rotated(k, rope, rope.k_norm))
    torch.testing.assert_close(k_cache.double(), expected, rtol=2e-3, atol=1e-5)
