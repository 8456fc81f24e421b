"""Launch the route's own kernel at real sizes, for tests/offline.py to compile."""

import torch

from pagedkv.engine.layers import Norm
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
