"""The reference and the kernels, against the definitions applied token by token."""

import itertools

import pytest
import torch
from torch.nn import functional

from pagedkv.engine.recurrent import Gating, launch, reference
from tests import offline

SLOTS = [3, 1, 0, 4, 0]  # the entries with no tokens point at slot 0
PADDING = 2
each_implementation = pytest.mark.parametrize("ops", [reference, launch], ids=["torch", "triton"])
each_dtype = pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float16, 1e-2)], ids=["fp32", "fp16"]
)


def randn(*shape, device, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def layout(counts, device):
    starts = [0, *itertools.accumulate(counts)]
    return [torch.tensor(each, dtype=torch.int32, device=device) for each in (SLOTS, starts)]


def slot_of_each_token(counts):
    return enumerate(slot for slot, count in zip(SLOTS, counts, strict=True) for _ in range(count))


def conv_inputs(counts, device, dtype, width=4):
    x = randn(sum(counts) + PADDING, 600, device=device, dtype=dtype)[:, :520]
    weight, bias = (randn(*shape, device=device, dtype=dtype) for shape in ((520, width), (520,)))
    return x, weight, bias, randn(5, 2, width - 1, 520, device=device, dtype=dtype)[:, 1]


def delta_inputs(counts, device, dtype):
    tokens = sum(counts) + PADDING
    q, k = randn(tokens, 2, 2, 12, device=device, dtype=dtype).unbind(1)
    v = randn(tokens, 4, 40, device=device, dtype=dtype)
    decay, beta = randn(tokens, 2, 4, device=device).unbind(1)
    log_decay = -decay.mul(3).sub(3).exp()  # from next to none to all
    return q, k, v, log_decay, beta.sigmoid().to(dtype), randn(5, 2, 4, 12, 40, device=device)[:, 1]


@each_implementation
@each_dtype
@pytest.mark.parametrize(("width", "has_bias"), [(4, False), (2, True)])
def test_convolution(ops, dtype, tolerance, width, has_bias, device):
    counts = [1, 2, 0, 5, 0]
    x, weight, bias, state = conv_inputs(counts, device, dtype, width)
    expected, expected_state = torch.zeros(x.shape, device=device), state.clone()
    for token, slot in slot_of_each_token(counts):
        inputs = torch.cat([expected_state[slot], x[token, None]])
        expected[token] = (inputs.float() * weight.T).sum(0) + bias * has_bias
        expected_state[slot] = inputs[1:]
    out = ops.causal_conv(x, weight, bias if has_bias else None, state, *layout(counts, device))
    torch.testing.assert_close(out.float(), expected, atol=tolerance, rtol=tolerance)
    assert torch.equal(state, expected_state)


@each_implementation
@each_dtype
def test_gated_delta_rule(ops, dtype, tolerance, device):
    counts = [1, 2, 0, 2 * reference.CHUNK_TOKENS + 3 if ops is reference else 4, 0]
    q, k, v, log_decay, beta, state = delta_inputs(counts, device, dtype)
    expected, expected_state = torch.zeros(v.shape, device=device), state.clone()
    for (token, slot), head in itertools.product(slot_of_each_token(counts), range(4)):
        query, key = (functional.normalize(x[token, head // 2].float(), dim=0) for x in (q, k))
        memory = expected_state[slot, head]
        memory *= log_decay[token, head].exp()
        memory += beta[token, head] * torch.outer(key, v[token, head] - key @ memory)
        expected[token, head] = query @ memory / 12**0.5
    out = ops.gated_delta_rule(q, k, v, log_decay, beta, state, *layout(counts, device))
    torch.testing.assert_close(out.float(), expected, atol=tolerance, rtol=tolerance)
    torch.testing.assert_close(state, expected_state, atol=2e-5, rtol=2e-5)


@each_implementation
@pytest.mark.parametrize("counts", [[1, 1, 1, 0, 0], [3, 20, 0, 1, 0]], ids=["decode", "mixed"])
def test_silu_and_the_gates_are_applied(ops, counts, device):
    is_decode, where = max(counts) == 1, layout(counts, device)
    *inputs, state = conv_inputs(counts, device, torch.float32)
    expected_state = state.clone()
    expected = functional.silu(reference.causal_conv(*inputs, expected_state, *where))
    out = ops.causal_conv(*inputs, state, *where, True, is_decode)
    torch.testing.assert_close((out, state), (expected, expected_state))

    *inputs, _, _, state = delta_inputs(counts, device, torch.float32)
    a, b = 5 * randn(2, len(out), 4, device=device)
    log_rate, bias = randn(2, 4, device=device)
    gates = -log_rate.exp() * functional.softplus(a + bias), 2 * b.sigmoid()
    expected_state = state.clone()
    expected = reference.gated_delta_rule(*inputs, *gates, expected_state, *where)
    out = ops.gated_delta_rule(*inputs, a, b, state, *where, Gating(log_rate, bias, 2.0), is_decode)
    torch.testing.assert_close((out, state), (expected, expected_state), atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("keys_are_alike", [False, True])
@pytest.mark.parametrize(
    ("dtype", "sizes"),  # the interpreter's bfloat16 products are wrong
    [
        (torch.float16, (1, 2, 12, 40)),
        pytest.param(torch.bfloat16, (16, 32, 128, 128), marks=pytest.mark.gpu),
    ],
)
def test_long_entries_run_in_chunks(dtype, sizes, keys_are_alike, device, monkeypatch):
    """Like keys and no decay make the worst triangular system."""
    monkeypatch.setattr(launch, "SIDE_BY_SIDE", 1)
    counts, (key_heads, heads, key_dim, value_dim) = [65, 1, 0, 133, 0], sizes
    tokens, where = sum(counts) + PADDING, layout(counts, device)
    q, k = randn(tokens, 2, key_heads, key_dim, device=device, dtype=dtype).unbind(1)
    v = randn(tokens, heads, value_dim, device=device, dtype=dtype)
    a, b = randn(tokens, 2, heads, device=device, dtype=dtype).unbind(1)
    k, a = (k + 9, a - 9) if keys_are_alike else (k, 3 * a - 4)
    a[70] = 1000  # which forgets all
    gating = Gating(*randn(2, heads, device=device, dtype=dtype))
    state = randn(5, heads, key_dim, value_dim, device=device)
    expected_state = state.clone()
    expected = reference.gated_delta_rule(q, k, v, a, b, expected_state, *where, gating)
    out = launch.gated_delta_rule(q, k, v, a, b, state, *where, gating)
    assert not out[-PADDING:].any()
    for ours, theirs in (out.float(), expected.float()), (state, expected_state):
        errors = (ours - theirs).flatten(1).norm(dim=1)
        assert errors.max() < 4 * torch.finfo(dtype).eps * theirs.flatten(1).norm(dim=1).max()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "make_inputs"), [("causal_conv", conv_inputs), ("gated_delta_rule", delta_inputs)]
)
def test_one_graph_serves_any_layout(name, make_inputs, device):
    captured, replayed = [1, 2, 0, 30, 0], [20, 0, 0, 3, 0]
    *inputs, state = make_inputs(captured, device, torch.float32)
    indices, starts = layout(captured, device)
    getattr(launch, name)(*inputs, state, indices, starts)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = getattr(launch, name)(*inputs, state, indices, starts)
    starts.copy_(layout(replayed, device)[1])
    expected_state = state.clone()
    expected = getattr(reference, name)(*inputs, expected_state, indices, starts)
    graph.replay()
    torch.testing.assert_close((out, state), (expected, expected_state), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("target", offline.PORTABLE)
def test_kernels_compile(target):
    kernels = offline.compiled_kernels(target, "tests.engine.recurrent.launches:everything")
    assert kernels == {
        "conv_kernel",
        "conv_state_kernel",
        "delta_rule_kernel",
        "chunk_systems_kernel",
        "chunk_scan_kernel",
    }
