"""Launch the recurrent kernels at Qwen3.5's sizes, for tests/offline.py to compile."""

import torch

from pagedkv.engine.recurrent import launch


def everything():
    def empty(*shape):
        return torch.empty(shape, dtype=torch.bfloat16)

    layout = torch.tensor([1, 0], dtype=torch.int32), torch.tensor([0, 1, 3], dtype=torch.int32)
    for bias in (None, empty(8192)):
        launch.causal_conv(empty(3, 8192), empty(8192, 4), bias, empty(2, 3, 8192), *layout)
    keys, gates, state = empty(3, 16, 128), empty(3, 32), torch.empty(2, 32, 128, 128)
    launch.gated_delta_rule(keys, keys, empty(3, 32, 128), gates.float(), gates, state, *layout)
