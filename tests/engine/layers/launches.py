"""Launch each layer kernel as a model would, for tests/offline.py to compile."""

import torch

from pagedkv.attention import runtime
from pagedkv.engine.layers import Linear, Norm, Rope, fused


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def layer(num_tokens=300, cache_dtype=torch.bfloat16, **scales):
    hidden, norm = empty(num_tokens, 1024), Norm(empty(1024), 1e-6)
    fused.norm_linear(hidden, hidden, norm, Linear(empty(128, 1024)), True)
    q, k, v = empty(num_tokens, 32, 128).split([16, 8, 8], dim=1)
    cache = empty(2, 16, 8, 128, dtype=cache_dtype)
    angles, head_norm = empty(num_tokens, 64, dtype=torch.float32), Norm(empty(128), 1e-6)
    rope, slots = Rope(angles, angles, head_norm, head_norm), empty(num_tokens, dtype=torch.int32)
    k_scale, v_scale = scales.get("k_scale"), scales.get("v_scale")
    fused.rope_and_write_kv(q, k, v, cache, cache, slots, rope, k_scale, v_scale)


def everything():
    layer()
    if runtime.hardware(torch.device("cpu")).capability >= 89:
        layer(cache_dtype=torch.float8_e4m3fn, k_scale=0.5, v_scale=torch.ones(()))
