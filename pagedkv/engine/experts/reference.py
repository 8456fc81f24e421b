"""Experts in plain torch, one after another. It syncs."""

import torch
from torch import Tensor
from torch.nn import functional

from pagedkv.engine.experts.values import Choices, Experts, Routing
from pagedkv.engine.layers import Matrix, Norm
from pagedkv.engine.layers.reference import rms_norm, silu_multiply
from pagedkv.engine.quantization.scales import values_of


def choose(logit_parts: Tensor, routing: Routing, slots: Tensor | None) -> Choices:
    weights, experts = logit_parts.float().sum(0).softmax(1).topk(routing.num_choices)
    if routing.normalises:
        weights /= weights.sum(1, keepdim=True)
    if slots is not None:
        experts.masked_fill_(slots[:, None] < 0, -1)
    return Choices(experts.int(), weights)


def adopt(chosen: Tensor, weights: Tensor, num_experts: int, slots: Tensor | None) -> Choices:
    chosen = chosen.clamp(0, num_experts - 1)
    are_same = chosen[:, :, None] == chosen[:, None, :]
    is_spare = are_same.tril(-1).any(2)
    if slots is not None:
        is_spare |= slots[:, None] < 0
    totals = weights.float()[:, None, :].where(are_same, 0).sum(2)
    return Choices(chosen.masked_fill(is_spare, -1).int(), totals)


def expert_parts(x: Tensor, choices: Choices, experts: Experts, norm: Norm | None = None) -> Tensor:
    def project(x: Tensor, matrix: Matrix, bias: Tensor | None, expert: int) -> Tensor:
        size = len(matrix.weight) // experts.num_experts
        weight = values_of(matrix.rows(expert * size, (expert + 1) * size), x.dtype)
        weight = weight.T if experts.is_transposed else weight
        return functional.linear(x, weight, None if bias is None else bias[expert])

    if norm is not None:
        x = rms_norm(x, norm)
    out, activate = torch.zeros_like(x, dtype=torch.float32), experts.activation or silu_multiply
    for expert in choices.experts[choices.experts >= 0].unique().tolist():
        tokens, ranks = torch.where(choices.experts == expert)
        activations = activate(project(x[tokens], experts.gate_up, experts.gate_up_bias, expert))
        outputs = project(activations, experts.down, experts.down_bias, expert)
        out.index_add_(0, tokens, outputs * choices.weights[tokens, ranks, None])
    return out.to(x.dtype)[None]
