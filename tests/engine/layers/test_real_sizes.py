"""The kernels for fp8 and experts at the shapes of Qwen3-8B and Qwen3-30B-A3B, in CUDA graphs."""

import pytest
import torch

from pagedkv.engine.experts import Experts, Routing, ops, reference
from pagedkv.engine.layers import Matrix
from pagedkv.engine.quantization.scales import Block
from tests.engine.layers.fp8 import Inputs, error, mlp, random_matrix, rounded

linear = pytest.importorskip("pagedkv.engine.quantization.linear")
pytestmark = pytest.mark.gpu

DTYPE = torch.bfloat16
DENSE = 4096, 12288
MIXTURE = 128, 2048, 768


def matrix(rows, columns, form, device):
    block = {"channels": Block(1, columns), "blocks": Block(128, 128)}.get(form)
    return random_matrix(rows, columns, block, device, DTYPE)


def replayed(function, changing):
    """What a graph gives that was captured while the tensor `changing` had other values."""
    eager, values = function(), changing.clone()
    changing.copy_(values.flip(-1))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    graph.replay()
    changing.copy_(values)
    for _ in range(20):  # overlapping kernels that raced would differ now and then
        graph.replay()
        assert torch.equal(result, eager)
    return result.float()


@pytest.mark.parametrize(
    ("num_tokens", "form"),
    [
        *((count, form) for count in (1, 16, 2048) for form in ("channels", "blocks")),
        (100, "channels"),
    ],
)
def test_an_fp8_mlp(device, num_tokens, form):
    hidden, inner = DENSE
    gate_up, gate_up_values = matrix(2 * inner, hidden, form, device)
    down, down_values = matrix(hidden, inner, form, device)
    block = linear.Fp8MLP(linear.Fp8Linear(gate_up), linear.Fp8Linear(down))
    inputs = Inputs.random(num_tokens, hidden, device, DTYPE)

    actual = replayed(lambda: block(*inputs)[0], inputs.update).sum(0)

    rounds = num_tokens > linear.MAX_TOKENS_IN_16_BITS
    rounding = rounded if rounds else torch.Tensor.float
    expected = mlp(inputs.normed_and_total()[0], gate_up_values, down_values, rounding)
    assert error(actual, expected) < (0.05 if rounds else 0.01)


@pytest.mark.parametrize(
    ("num_tokens", "form"),
    [
        *((count, form) for count in (1, 16, 2048) for form in ("bf16", "blocks")),
        (256, "bf16"),
        (2048, "channels"),
    ],
)
def test_experts(device, num_tokens, form):
    count, hidden, inner = MIXTURE
    gate_up, gate_up_values = matrix(count * 2 * inner, hidden, form, device)
    down, down_values = matrix(count * hidden, inner, form, device)
    inputs = Inputs.random(num_tokens, hidden, device, DTYPE)
    normed, total = inputs.normed_and_total()
    x, *norm = (total.to(DTYPE), inputs.norm) if num_tokens == 1 else (normed.to(DTYPE),)
    # No two are near enough to change places, and the last experts are crowded.
    generator = torch.Generator(device).manual_seed(0)
    noise = torch.rand(1, num_tokens, count, generator=generator, device=device)
    logits = (noise + torch.linspace(0, 0.3, count, device=device)).argsort().argsort() / 8
    num_real = num_tokens - num_tokens // 5
    slots = num_real - 1 - torch.arange(num_tokens, device=device)
    routing, code = Routing(8, True), ops.implementation(device)

    def run():
        choices = code.choose(logits, routing, slots)
        return code.expert_parts(x, choices, Experts(count, gate_up, down), *norm)

    actual = replayed(run, logits).sum(0)

    exact = Experts(count, Matrix(gate_up_values), Matrix(down_values))
    [expected] = reference.expert_parts(normed, reference.choose(logits, routing, slots), exact)
    rounds = form != "bf16" and num_tokens > 16  # which the reference does not do
    assert error(actual[:num_real], expected[:num_real]) < (0.08 if rounds else 0.015)
    assert not actual[num_real:].any()
