"""Launch each layer kernel as a model would, for tests/offline.py to compile."""

import torch

from pagedkv.attention.call import Call
from pagedkv.engine.experts import ClampedGate, Experts, Routing
from pagedkv.engine.experts import fused as experts
from pagedkv.engine.layers import Linear, Matrix, Norm, Rope, fused, one_row
from pagedkv.engine.quantization.linear import Fp8Linear, Fp8MLP
from pagedkv.gpu import runtime


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def mlp(num_tokens):
    hidden, norm = empty(num_tokens, 1024), Norm(empty(1024), 1e-6)
    gate_up, down = Linear(empty(6144, 1024)), Linear(empty(1024, 3072), empty(1024))
    activations, _ = fused.norm_linear(hidden[None], hidden, norm, gate_up, True)
    fused.add_rms_norm(fused.linear_parts(activations, down), hidden, norm)


def rope(cache_dtype, k_scale=None, v_scale=None):
    q, k, v = empty(3, 32, 128).split([16, 8, 8], dim=1)
    cache, slots = empty(2, 16, 8, 128, dtype=cache_dtype), empty(3, dtype=torch.int32)
    angles, norm = empty(3, 64, dtype=torch.float32), Norm(empty(128), 1e-6)
    rope = Rope(angles, angles, norm, norm)
    fused.rope_and_write_kv(q, k, v, cache, cache, slots, rope, k_scale, v_scale)


def lone_row(heads, kv_heads, dim, norm, window, tokens=1):
    q, k, v = empty(tokens, heads + 2 * kv_heads, dim).split([heads, kv_heads, kv_heads], dim=1)
    cache, angles = empty(2, 128, kv_heads, dim), empty(tokens, dim // 2, dtype=torch.float32)
    if one_row.serves(q, k, v, cache, cache):
        rows = empty(1, 2, dtype=torch.int32), empty(1, dtype=torch.int32)
        starts = None if tokens == 1 else empty(2, dtype=torch.int32)
        call = Call(
            q, cache, cache.clone(), *rows, starts, empty(*q.shape), None, 0.1, window=window
        )
        one_row.attend(call, k, v, Rope(angles, angles, norm, norm))


def everything():
    mlp(1)
    mlp(5)
    mlp(20)
    mlp(4096 + 128)
    lone_row(32, 4, 128, Norm(empty(128), 1e-6), None)
    lone_row(9, 3, 64, None, 100)
    lone_row(32, 8, 128, Norm(empty(128), 1e-6), 100, tokens=5)
    fused.silu_multiply(empty(3, 6144))
    rope(torch.bfloat16)
    if runtime.hardware(torch.device("cpu")).capability >= 89:
        rope(torch.float8_e4m3fn, 0.5, torch.ones(()))


def fp8_matrix(rows, columns, *, blocks):
    scales = empty(*((rows // 128, columns // 128) if blocks else (rows, 1)), dtype=torch.float32)
    return Matrix(empty(rows, columns, dtype=torch.float8_e4m3fn), scales, rounds_inputs=True)


def fp8():
    for num_tokens, blocks in (1, False), (1, True), (16, False), (200, True):
        gate_up = Fp8Linear(fp8_matrix(6144, 1024, blocks=blocks))
        down = Fp8Linear(fp8_matrix(1024, 3072, blocks=blocks), empty(1024))
        hidden = empty(num_tokens, 1024)
        Fp8MLP(gate_up, down)(hidden[None], hidden, Norm(empty(1024), 1e-6))


def mixture():
    plain = Experts(60, Matrix(empty(60 * 512, 1024)), Matrix(empty(60 * 1024, 256)))
    cases = [(plain, 1), (plain, 2048)]
    if runtime.hardware(torch.device("cpu")).capability >= 89:
        matrices = (fp8_matrix(*each.weight.shape, blocks=True) for each in plain[1:3])
        cases.append((Experts(60, *matrices), 16))
    for weights, num_tokens in cases:
        slots = empty(num_tokens, dtype=torch.int64)
        choices = experts.choose(empty(1, num_tokens, 60), Routing(6, True), slots)
        experts.expert_parts(empty(num_tokens, 1024), choices, weights)
    of_another_router(1, plain)


def of_another_router(num_tokens, weights, num_choices=6):
    slots, shares = empty(num_tokens, dtype=torch.int64), torch.empty(num_tokens, num_choices)
    choices = experts.adopt(shares.long(), shares, weights.num_experts, slots)
    experts.expert_parts(empty(num_tokens, weights.shape(weights.gate_up)[1]), choices, weights)


def deepseek_v2_lite():
    weights = Experts(64, Matrix(empty(64 * 2816, 2048)), Matrix(empty(64 * 2048, 1408)))
    for num_tokens in 1, 16, 128, 256, 8192:
        of_another_router(num_tokens, weights)


def gpt_oss():
    rest = empty(32, 5760), empty(32, 2880), ClampedGate(1.702, 7.0)
    down = Matrix(empty(32 * 2880, 2880))
    for num_tokens in 1, 2048:
        of_another_router(num_tokens, Experts(32, Matrix(empty(32 * 5760, 2880)), down, *rest), 4)
        transposed = Experts(32, Matrix(empty(32 * 2880, 5760)), down, *rest, is_transposed=True)
        of_another_router(num_tokens, transposed, 4)
