"""Norms and products against their reference in float64."""

import pytest
import torch

from pagedkv.engine.layers import Linear, Norm, reference, tiles
from pagedkv.gpu import runtime
from tests import offline

fused = pytest.importorskip("pagedkv.engine.layers.fused")

H100 = runtime.Hardware(*offline.TARGETS["sm_90"][1])
# The interpreter's bfloat16 products are wrong.
DTYPES = [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]


@pytest.fixture
def random(device):
    generator = torch.Generator(device).manual_seed(0)

    def draw(*shape, dtype, std=1.0):
        return (std * torch.randn(shape, generator=generator, device=device)).to(dtype)

    return draw


@pytest.fixture
def skinny(monkeypatch):
    """Use the skinny kernels on whatever runs the tests."""
    monkeypatch.setattr(fused, "_is_skinny", lambda x, projection: True)


def exact(value):
    if isinstance(value, tuple):
        return type(value)(*map(exact, value))
    return value.double() if isinstance(value, torch.Tensor) else value


def assert_close(actual, expected, dtype):
    tolerance = 4 * torch.finfo(dtype).eps
    atol = tolerance * expected.std().item()
    torch.testing.assert_close(actual.double(), expected, rtol=tolerance, atol=atol)


def check_block(random, num_tokens, hidden, inner, dtype, *, gated, bias):
    """Norm, project up and project down, as half of a layer does."""

    def projection(outputs, inputs):
        weight = random(outputs, inputs, dtype=dtype, std=inputs**-0.5)
        return Linear(weight, random(outputs, dtype=dtype) if bias else None)

    update = random(1, num_tokens, hidden, dtype=dtype)
    residual, norm = random(num_tokens, hidden, dtype=dtype), Norm(random(hidden, dtype=dtype), 0.1)
    up, down = projection(2 * inner if gated else inner, hidden), projection(hidden, inner)
    expected, expected_total = reference.norm_linear(
        *map(exact, (update, residual, norm, up)), gated
    )

    activations, total = fused.norm_linear(update, residual, norm, up, gated)

    assert_close(total, expected_total, dtype)
    assert (activations - expected).norm() < 2 * torch.finfo(dtype).eps * expected.norm()
    if inner % tiles.MIN_BLOCK_K == 0:
        expected = reference.linear(exact(activations), exact(down))
        assert_close(fused.linear(activations, down), expected, dtype)
        assert_close(fused.linear_parts(activations, down).sum(0), expected, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, *DTYPES])
@pytest.mark.parametrize(("num_parts", "width"), [(1, 576), (4, 64), (2, 5)])
def test_add_rms_norm(random, dtype, num_parts, width):
    update = random(num_parts, 3, width, dtype=dtype if num_parts == 1 else torch.float32, std=300)
    arguments = update, random(3, width, dtype=dtype), Norm(random(width, dtype=dtype), 1e3)
    expected = reference.add_rms_norm(*map(exact, arguments))
    for actual, wanted in zip(fused.add_rms_norm(*arguments), expected, strict=True):
        assert actual.dtype == dtype
        assert_close(actual, wanted, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, *DTYPES])
@pytest.mark.parametrize("width", [7, 1536])
def test_silu_multiply(random, dtype, width):
    gate_up = random(3, 2 * width, dtype=dtype, std=3)
    assert_close(fused.silu_multiply(gate_up), reference.silu_multiply(exact(gate_up)), dtype)


@pytest.mark.usefixtures("skinny")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("num_tokens", "hidden", "inner", "gated", "bias"),
    [
        (1, 64, 64, False, True),
        (1, 192, 9, True, True),
        (1, 4160, 7, False, False),
        (2, 64, 256, True, True),
        (19, 192, 77, True, False),
        (70, 64, 128, False, True),
        (130, 64, 600, True, False),
        (130, 64, 600, False, False),
    ],
)
def test_skinny_products(random, num_tokens, hidden, inner, dtype, gated, bias):
    check_block(random, num_tokens, hidden, inner, dtype, gated=gated, bias=bias)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("num_tokens", [2, 5, 8, 16])
@pytest.mark.parametrize(
    ("hidden", "inner", "gated", "bias"),
    [
        (960, 2560, True, False),
        (4160, 77, True, True),
        (64, 4416, False, True),
        (192, 21, False, False),
    ],
)
def test_a_few_tokens(random, num_tokens, hidden, inner, dtype, gated, bias):
    check_block(random, num_tokens, hidden, inner, dtype, gated=gated, bias=bias)


@pytest.mark.gpu
@pytest.mark.parametrize("num_tokens", [1, 3, 16, 24, 64, 100, 200, 300, 1000, 1024, 4090])
@pytest.mark.parametrize(("hidden", "inner"), [(1024, 3072), (4096, 12288)])
def test_real_sizes(random, num_tokens, hidden, inner):
    check_block(random, num_tokens, hidden, inner, torch.bfloat16, gated=True, bias=False)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("num_tokens", "hidden", "inner"), [(130, 192, 384), (2200, 64, 256)])
def test_the_wide_product_rounds_as_one_that_is_stored(random, num_tokens, hidden, inner, dtype):
    """The inputs are small integers, so that sums are exact in any order, but too long to store."""
    x = (30 * random(num_tokens, hidden, dtype=dtype)).round()
    weight = (30 * random(2 * inner, hidden, dtype=dtype)).round() / 4096
    stored = (x.double() @ weight.double().T).to(dtype)
    assert torch.equal(fused.wide_gated_matmul(x, weight), fused.silu_multiply(stored))


@pytest.mark.parametrize("may_split", [False, True])
@pytest.mark.parametrize("columns", [64, 576, 896, 1536, 3072, 11008, 18944])
def test_tiles_fit_and_change_only_at_powers_of_two(columns, may_split):
    def choice(num_tokens, weight):
        skinny = tiles.is_skinny(num_tokens, weight, H100)
        return skinny and tiles.choose_tile(num_tokens, weight, H100, may_split=may_split)

    for rows in (64, 960, 4096, 151936):
        weight = torch.empty(rows, columns, dtype=torch.bfloat16, device="meta")
        for num_tokens in range(2, 600):
            tile = choice(num_tokens, weight)
            assert tile == choice(1 << (num_tokens - 1).bit_length(), weight)
            if tile:
                assert columns % (tile.num_parts * tile.block_k) == 0
                stage_bytes = 2 * (tile.block_m + tile.block_n) * tile.block_k
                assert 3 <= tile.num_stages <= H100.shared_memory // stage_bytes


@pytest.mark.parametrize("target", offline.PORTABLE)
def test_kernels_compile(target):
    expected = {"add_rms_norm_kernel", "silu_multiply_kernel", "rope_and_write_kv_kernel"}
    if target == "sm_90":
        expected |= {"matvec_kernel", "matmul_kernel", "gated_matmul_kernel", "few_tokens_kernel"}
        expected |= {"wide_gated_matmul_kernel", "one_row_kernel", "one_row_reduce_kernel"}
    assert offline.compiled_kernels(target, "tests.engine.layers.launches:everything") == expected
