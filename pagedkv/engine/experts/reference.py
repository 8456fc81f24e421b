"""Experts in plain torch, one after another. It syncs, and takes no fp8."""

import torch
from torch import Tensor
from torch.nn import functional

from pagedkv.engine.experts.values import Choices, Experts, Routing
from pagedkv.engine.layers import Norm
from pagedkv.engine.layers.reference import silu_multiply


def choose(logit_parts: Tensor, routing: Routing, slots: Tensor | None) -> Choices:
    weights, experts = logit_parts.float().sum(0).softmax(1).topk(routing.num_choices)
    if routing.normalises:
        weights /= weights.sum(1, keepdim=True)
    if slots is not None:
        experts.masked_fill_(slots[:, None] < 0, -1)
    return Choices(experts.int(), weights)


def expert_parts(x: Tensor, choices: Choices, experts: Experts, norm: Norm | None = None) -> Tensor:
    if norm is not None:
        x = functional.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)
    gate_ups = experts.gate_up.weight.unflatten(0, (experts.num_experts, -1))
    downs = experts.down.weight.unflatten(0, (experts.num_experts, -1))
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in choices.experts[choices.experts >= 0].unique().tolist():
        tokens, ranks = torch.where(choices.experts == expert)
        activations = silu_multiply(functional.linear(x[tokens], gate_ups[expert]))
        outputs = functional.linear(activations, downs[expert])
        out.index_add_(0, tokens, outputs * choices.weights[tokens, ranks, None])
    return out.to(x.dtype)[None]
