"""The recurrent operators. Each picks its Triton kernel or its plain-torch reference.

Entry i has the tokens `query_starts[i]:query_starts[i + 1]` and the state `state[indices[i]]`,
which is updated in place. An entry with no tokens touches nothing, and padding tokens get zeros.
`is_decode` is `attend.is_decode`, and saves launches.
"""

import functools
import importlib
from types import ModuleType

import torch
from torch import Tensor

from pagedkv.engine.recurrent import reference
from pagedkv.engine.recurrent.reference import Gating
from pagedkv.gpu import runtime


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor,
    indices: Tensor,
    query_starts: Tensor,
    *,
    silu: bool = False,
    is_decode: bool = False,
) -> Tensor:
    """Convolve each channel of `x` [tokens, channels] with its row of `weight` [channels, width].

    `state` is [slots, width - 1, channels]: a sequence's last inputs, oldest first. `silu` applies
    SiLU to the result.
    """
    return _implementation(x.device).causal_conv(
        x, weight, bias, state, indices, query_starts, silu, is_decode
    )


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor,
    indices: Tensor,
    query_starts: Tensor,
    *,
    gating: Gating | None = None,
    is_decode: bool = False,
) -> Tensor:
    """Gated DeltaNet (arXiv 2412.06464). With q and k scaled to length 1, each token does::

        S = exp(log_decay) S
        S = S + beta k (v - S^T k)^T
        out = S^T q / sqrt(key_dim)

    `q` and `k` are [tokens, key heads, key_dim]; `v` and the result are [tokens, heads,
    value_dim]; `log_decay` and `beta` are [tokens, heads]; `state` is float32 [slots, heads,
    key_dim, value_dim]. Neighbouring heads share a key head. With `gating`, `log_decay` and `beta`
    are its `a` and `b`.
    """
    return _implementation(q.device).gated_delta_rule(
        q, k, v, log_decay, beta, state, indices, query_starts, gating, is_decode
    )


@functools.cache
def _implementation(device: torch.device) -> ModuleType:
    if runtime.has_triton(device):
        return importlib.import_module("pagedkv.engine.recurrent.launch")
    return reference
