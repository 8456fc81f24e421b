"""Launch the recurrent kernels at Qwen3.5's sizes, for tests/offline.py to compile."""

import torch

from pagedkv.engine.recurrent import Gating, launch


def everything():
    def empty(*shape):
        return torch.empty(shape, dtype=torch.bfloat16)

    layout = torch.tensor([1, 0]), torch.tensor([0, 1, 3], dtype=torch.int32)
    qkv, _, b, a = empty(3, 12_352).split([8192, 4096, 32, 32], dim=1)
    q, k, v = empty(3, 64, 128).split([16, 16, 32], dim=1)
    state, gating = torch.empty(2, 32, 128, 128), Gating(empty(32), empty(32))
    for bias, is_decode in (None, False), (empty(8192), True):
        launch.causal_conv(qkv, empty(8192, 4), bias, empty(2, 3, 8192), *layout, True, is_decode)
    launch.gated_delta_rule(q, k, v, a, b, state, *layout, gating)
    launch.gated_delta_rule(q, k, v, a.float(), b, state, *layout, None, True)
