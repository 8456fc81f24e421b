"""Launch the route's own kernels at real sizes, for tests/offline.py to compile."""

import torch

from pagedkv.engine.layers import Linear, Norm
from pagedkv.engine.model.from_transformers.fused import launch, ops


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def everything():
    heads, angles = empty(3, 16, 512)[..., :256], torch.empty(3, 32)
    launch.rms_norm(empty(1, 3, 4096), Norm(empty(4096), 1e-6), None)
    launch.rms_norm(heads, Norm(empty(256), 1e-6), heads)
    for norm in None, Norm(torch.empty(256), 1e-6):
        launch.rotate(heads, norm, angles, angles)
    for name in ops.ACTIVATIONS:
        launch.apply_gate(*empty(3, 2 * 10_944).chunk(2, dim=1), name)
    for tokens in 1, 128, 256, 4096:
        experts(tokens, empty(64, 2816, 2048), empty(64, 2048, 1408), None)
    experts(16, empty(32, 2880, 2880).mT, empty(32, 2880, 2880).mT, torch.relu, empty(32, 2880))
    experts(16, torch.empty(8, 64, 48), torch.empty(8, 48, 32), None)


def experts(tokens, up, down, activate, bias=None):
    x, shares = up.new_empty(tokens, up.shape[2]), torch.empty(tokens, 6)
    launch.run_experts(x, shares.long(), shares, Linear(up, bias), Linear(down, bias), activate)
