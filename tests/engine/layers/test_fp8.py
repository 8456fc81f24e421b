"""The fp8 kernels against their dequantised weights."""

import pytest
import torch

from pagedkv.engine.layers import Matrix, reference
from pagedkv.engine.quantization.scales import FP8, Block, dequantise, quantise
from pagedkv.gpu import runtime
from tests import offline
from tests.engine.layers.fp8 import Inputs, error, mend_interpreter, mlp, random_matrix, rounded

products = pytest.importorskip("pagedkv.engine.quantization.products")
linear = pytest.importorskip("pagedkv.engine.quantization.linear")

HALF = torch.float16  # the interpreter's bfloat16 products are wrong


@pytest.fixture(autouse=True)
def exact_rounding(monkeypatch):
    mend_interpreter(monkeypatch)


@pytest.mark.parametrize("block", [Block(1, 300), Block(130, 300), Block(128, 128)])
def test_quantising_keeps_three_bits_of_each_block(block):
    values = torch.randn(130, 300, generator=torch.Generator().manual_seed(0))
    values[128:] *= 1e-3 if block.rows < 130 else 1
    values[:, 256:] *= 1e4 if block.columns < 300 else 1
    weight, scales = quantise(values, block)
    assert scales.shape == block.counts(values.shape)
    assert error(dequantise(weight, scales, block)[:, :256], values[:, :256]) < 2**-4
    assert not dequantise(*quantise(0 * values, block), block).any()


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
@pytest.mark.parametrize("gated", [False, True])
def test_each_token_has_its_own_scale(device, gated):
    sizes = torch.tensor([1e-2, 1, 1e4, 0], device=device)[:, None]
    x = (Inputs.random(4, 2 * 77, device, HALF).residual * sizes).to(HALF)
    expected = rounded(reference.silu_multiply(x.float()) if gated else x)
    values, scales = products.quantise(x, gated=gated)
    actual = values.float() * scales
    assert error(actual[:3], expected[:3]) < 0.01
    assert not actual[3].any()


@pytest.mark.parametrize(
    ("num_tokens", "hidden", "inner", "block_rows", "rounds_inputs"),
    [
        (1, 40, 12, None, True),
        (1, 5, 3, None, True),
        (3, 256, 256, 128, True),
        (16, 200, 77, None, True),
        (17, 200, 136, 8, True),
        (17, 136, 24, 8, False),
        pytest.param(1, 136, 8, 8, True, marks=pytest.mark.slow),
        pytest.param(70, 256, 512, 128, True, marks=pytest.mark.slow),
        pytest.param(130, 72, 300, None, True, marks=pytest.mark.slow),
        pytest.param(130, 72, 300, None, False, marks=pytest.mark.slow),
    ],
)
def test_products(device, monkeypatch, num_tokens, hidden, inner, block_rows, rounds_inputs):
    monkeypatch.setattr(products, "MATVEC_MAX_COLUMNS", 32)  # so that narrow rows take turns too

    def projection(rows, columns):
        block = Block(block_rows, 128) if block_rows else Block(1, columns)
        matrix, values = random_matrix(rows, columns, block, device)
        bias = torch.linspace(-1, 1, rows, device=device, dtype=HALF)
        return linear.Fp8Linear(matrix._replace(rounds_inputs=rounds_inputs), bias), values, bias

    def expect(x, values, bias):
        return (rounded(x) if rounds else x.float()) @ values.T + bias

    rounds = rounds_inputs and num_tokens > linear.MAX_TOKENS_IN_16_BITS
    tolerance = 0.01 if rounds else 0.002  # a value on a tie may round either way
    (up, *up_values), (down, *down_values) = (
        projection(2 * inner, hidden),
        projection(hidden, inner),
    )
    inputs = Inputs.random(num_tokens, hidden, device, HALF)
    normed, expected_total = inputs.normed_and_total()
    expected = expect(normed, *up_values)

    gate_up, total = up.after_norm(*inputs)
    activations, _ = up.after_norm(*inputs, gated=True)

    assert error(total, expected_total) < 0.001
    assert error(gate_up, expected) < tolerance
    assert error(activations, reference.silu_multiply(expected)) < 2 * tolerance
    assert error(down(activations), expect(activations, *down_values)) < tolerance
    assert error(down.parts(activations).sum(0), expect(activations, *down_values)) < tolerance


def test_an_mlp_around_torchs_product(device, monkeypatch):
    """With the real product on a GPU. A CPU's takes no scales for rows in every torch."""

    def scaled_mm(a, b, a_scales, b_scales, *, bias, out_dtype, use_fast_accum):
        assert (a.dtype, b.dtype, a.stride(1), b.stride(0)) == (FP8, FP8, 1, 1)
        assert (a_scales.shape, b_scales.shape) == ((len(a), 1), (1, b.shape[1]))
        return (a.float() @ b.float() * a_scales * b_scales).to(out_dtype)

    dtype = torch.bfloat16
    if device.type == "cpu":
        dtype = HALF
        monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    monkeypatch.setattr(products, "suits_torch", lambda *arguments: True)
    up, up_values = random_matrix(256, 64, Block(1, 64), device)
    down, down_values = random_matrix(64, 128, Block(1, 128), device)
    inputs = Inputs.random(18, 64, device, dtype)

    parts, _ = linear.Fp8MLP(linear.Fp8Linear(up), linear.Fp8Linear(down))(*inputs)

    expected = mlp(inputs.normed_and_total()[0], up_values, down_values, rounded)
    assert error(parts.sum(0), expected) < 0.04


@pytest.mark.parametrize("target", ["sm_89", "sm_90"])
@pytest.mark.parametrize(("rows", "columns"), [(64, 200), (4096, 12288), (24576, 4096)])
def test_tiles_fit_and_change_only_at_powers_of_two(target, rows, columns):
    card = runtime.Hardware(*offline.TARGETS[target][1])
    weight = torch.empty(rows, columns, dtype=FP8, device="meta")
    matrix = Matrix(weight, weight[:, :1])

    def choice(num_tokens, dtype):
        x = torch.empty(num_tokens, columns, dtype=dtype, device="meta")
        return products.choose_tile(x, matrix, card, may_split=True)

    for num_tokens in (2, 3, 17, 33, 65, 129, 257, 3000):
        for dtype in FP8, HALF:
            tile = choice(num_tokens, dtype)
            assert tile == choice(1 << (num_tokens - 1).bit_length(), dtype)
            assert tile.num_parts == 1 or columns % (tile.num_parts * tile.block_k) == 0
            stage_bytes = (tile.block_m * dtype.itemsize + tile.block_n) * tile.block_k
            assert 2 <= tile.num_stages <= card.shared_memory // stage_bytes


@pytest.mark.parametrize("target", [offline.SM_90, pytest.param("sm_89", marks=pytest.mark.slow)])
def test_kernels_compile(target):
    assert offline.compiled_kernels(target, "tests.engine.layers.launches:fp8") == {
        "add_rms_norm_kernel",
        "fp8_matmul_kernel",
        "fp8_matvec_kernel",
        "norm_and_quantise_kernel",
        "quantise_kernel",
    }
