"""The experts' kernels against a loop over tokens."""

import pytest
import torch

from pagedkv.engine.experts import Choices, ClampedGate, Experts, Routing, ops, reference
from pagedkv.engine.layers import Matrix
from pagedkv.engine.layers.reference import silu_multiply
from pagedkv.engine.quantization.scales import Block
from tests import offline
from tests.engine.layers.fp8 import Inputs, error, mend_interpreter, mlp, random_matrix, rounded

fused = pytest.importorskip("pagedkv.engine.experts.fused")

HALF = torch.float16  # the interpreter's bfloat16 products are wrong


def random_logits(*shape, device):
    return torch.randn(shape, generator=torch.Generator(device).manual_seed(0), device=device)


@pytest.mark.parametrize("normalises", [False, True])
@pytest.mark.parametrize(("num_experts", "num_choices"), [(128, 8), (60, 3), (2, 2), (1, 1)])
def test_choices(device, num_experts, num_choices, normalises):
    logits, slots = random_logits(2, 3, num_experts, device=device), torch.tensor([7, -1, 0])
    arguments = logits, Routing(num_choices, normalises), slots.to(device)
    torch.testing.assert_close(fused.choose(*arguments), reference.choose(*arguments))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in the interpreter
@pytest.mark.parametrize("value", [0.0, torch.nan, torch.inf, -torch.inf])
def test_any_logits_choose_experts_that_differ(device, value):
    logits = torch.full((1, 2, 6), value, device=device)
    logits[0, 1, 4] = 1e4
    for row in fused.choose(logits, Routing(3, True), None).experts.tolist():
        assert len(set(row) & set(range(6))) == 3


def test_sorting_more_tokens_than_a_block(device, monkeypatch):
    monkeypatch.setattr(fused, "SORT_BLOCK", 8)
    slots = torch.arange(19, -2, -1, device=device)
    choices = reference.choose(random_logits(1, 21, 5, device=device), Routing(3, True), slots)
    out = torch.ones(3, 21, 11, device=device)
    counts, pairs = fused.sort(choices, 5, out)
    for expert in range(5):
        [expected] = torch.where(choices.experts.flatten() == expert)
        assert pairs[expert, : counts[expert]].tolist() == expected.tolist()
    assert out.sum((0, 2)).tolist() == [33] * 20 + [0]


@pytest.mark.filterwarnings("ignore:invalid value")  # padding's unwritten rows are quantised too
@pytest.mark.parametrize(
    ("num_tokens", "hidden", "inner", "form"),
    [
        (1, 24, 9, torch.float32),
        pytest.param(1, 8, 264, "channels", marks=pytest.mark.slow),
        (1, 136, 8, "blocks"),
        (3, 72, 40, torch.float32),
        (5, 136, 136, "blocks"),
        (20, 40, 24, "channels"),
        (150, 72, 24, HALF),
    ],
)
def test_outputs(device, monkeypatch, num_tokens, hidden, inner, form):
    """Expert 0 is crowded, and expert 4, which only padding would choose, is poisoned."""

    def matrix(rows, columns):
        block = {"channels": Block(1, columns), "blocks": Block(8, 128)}.get(form)
        made, values = random_matrix(5 * rows, columns, block, device, dtype)
        (made.weight if block is None else made.scales).unflatten(0, (5, -1))[4] = torch.nan
        return made, values.unflatten(0, (5, rows))

    mend_interpreter(monkeypatch)
    dtype = HALF if isinstance(form, str) else form
    (gate_up, gate_ups), (down, downs) = matrix(2 * inner, hidden), matrix(hidden, inner)
    inputs = Inputs.random(num_tokens, hidden, device, dtype)
    normed, total = (each.to(dtype) for each in inputs.normed_and_total())
    num_real = max(num_tokens - 2, 1)
    logits = random_logits(1, num_tokens, 5, device=device)
    logits[:, :, 0] += 3
    logits[:, :num_real, 4] = -torch.inf
    slots = torch.arange(num_real - 1, num_real - 1 - num_tokens, -1, device=device)
    choices = fused.choose(logits, Routing(3, True), slots)
    x, *norm = (total, inputs.norm) if num_tokens == 1 else (normed,)

    actual = fused.expert_parts(x, choices, Experts(5, gate_up, down), *norm).float().sum(0)

    rounds = isinstance(form, str) and fused.pairs_per_tile(num_tokens, 3, 5) > 16
    rounding = rounded if rounds else torch.Tensor.float
    outputs = [mlp(normed, *weights, rounding) for weights in zip(gate_ups, downs, strict=True)]
    chosen = torch.stack(outputs)[choices.experts.T.long(), torch.arange(num_tokens, device=device)]
    expected = (chosen * choices.weights.T[:, :, None]).sum(0)
    tolerance = 0.03 if rounds else 0.003 if dtype == HALF else 1e-5
    assert error(actual[:num_real], expected[:num_real]) < tolerance
    assert not actual[num_real:].any()


CLAMPED = ClampedGate(1.702, 0.7)


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:overflow")  # in unwritten rows
@pytest.mark.parametrize(
    ("dtype", "num_tokens", "hidden", "activation", "is_transposed"),
    [
        *((torch.float32, 1, 12, each, False) for each in (None, CLAMPED, torch.sin)),
        (torch.float32, 1, 40, None, True),
        (torch.float32, 30, 72, torch.sin, True),
        (torch.float32, 4, 72, CLAMPED, False),
        (HALF, 4, 136, CLAMPED, True),
        (HALF, 50, 72, None, False),
        *(
            pytest.param(torch.bfloat16, count, 576, *form, marks=pytest.mark.gpu)
            for count in (1, 40, 900)
            for form in [(None, False), (CLAMPED, False), (CLAMPED, True)]
        ),
    ],
)
def test_another_routers_choices(
    device, monkeypatch, dtype, num_tokens, hidden, activation, is_transposed
):
    """Expert 1 gets every token, and 0 none. Some are chosen twice, and one is out of range."""
    torch.manual_seed(0)
    inner = hidden // 2
    shapes = (inner if activation is torch.sin else hidden, hidden), (hidden, inner)
    weights = [(torch.randn(5, *each) / each[1] ** 0.5).to(device, dtype) for each in shapes]
    biases = [torch.randn(5, each[0]).to(device, dtype) for each in shapes]
    matrices = (Matrix((w.mT if is_transposed else w).contiguous().flatten(0, 1)) for w in weights)
    experts = Experts(5, *matrices, *biases, activation, is_transposed)
    x, shares = torch.randn(num_tokens, hidden).to(device, dtype), torch.rand(num_tokens, 3)
    chosen, shares = torch.randint(2, 5, (num_tokens, 3), device=device), shares.to(device, dtype)
    chosen[:, 0], chosen[0, 1], chosen[0, 2] = 1, 5, 4
    slots = max(num_tokens - 2, 0) - torch.arange(num_tokens, device=device)

    first = x.float() @ weights[0].float().mT + biases[0][:, None]
    outputs = (activation or silu_multiply)(first) @ weights[1].float().mT + biases[1][:, None]
    picked = outputs[chosen.clamp(max=4).T, torch.arange(num_tokens, device=device)]
    expected = (picked * shares.T[:, :, None]).sum(0)
    for code in fused, reference:
        monkeypatch.setattr(ops, "implementation", lambda device, code=code: code)
        actual = ops.run_experts(x, chosen, shares, experts, slots)
        tolerance = max(3 * torch.finfo(dtype).eps, 1e-5)
        assert error(actual[slots >= 0], expected[slots >= 0]) < tolerance
        assert not actual[slots < 0].any()


@pytest.mark.parametrize("num_tokens", [1, 2])
def test_a_step_of_only_padding(device, num_tokens):
    gate_up, down = (random_matrix(*shape, None, device, HALF)[0] for shape in [(32, 8), (16, 8)])
    experts = torch.full((num_tokens, 2), -1, dtype=torch.int32, device=device)
    x = torch.ones(num_tokens, 8, dtype=HALF, device=device)
    for code in fused, reference:
        parts = code.expert_parts(x, Choices(experts, experts.float()), Experts(2, gate_up, down))
        assert not parts.any()


@pytest.mark.parametrize(
    "target",
    [offline.SM_90, *(pytest.param(name, marks=pytest.mark.slow) for name in ("sm_86", "gfx942"))],
)
def test_kernels_compile(target):
    assert offline.compiled_kernels(target, "tests.engine.layers.launches:mixture") == {
        "adopt_kernel",
        "choose_kernel",
        "expert_down_kernel",
        "expert_up_kernel",
        "grouped_matmul_kernel",
        "sort_kernel",
    }


@pytest.mark.slow
@pytest.mark.parametrize("model", ["deepseek_v2_lite", "gpt_oss"])
def test_kernels_compile_at_real_sizes(model):
    found = offline.compiled_kernels("sm_90", f"tests.engine.layers.launches:{model}")
    assert found >= {"expert_down_kernel", "expert_up_kernel", "grouped_matmul_kernel"}
