"""Projections with fp8 weights, for a GPU with fp8 tensor cores.

Few tokens keep their 16 bits, since their time goes to reading the weights. Many are quantised,
each with its own scale, so that the tensor cores work at twice the rate.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pagedkv.engine.layers import GatedMLP, Matrix, Norm, fused
from pagedkv.engine.quantization import products
from pagedkv.engine.quantization.products import Tokens

MAX_TOKENS_IN_16_BITS = 16


class Fp8Linear(NamedTuple):
    """A `Projection`."""

    matrix: Matrix
    bias: Tensor | None = None

    @property
    def weight(self) -> Tensor:
        return self.matrix.weight

    def __call__(self, x: Tensor) -> Tensor:
        return self._project(self._inputs(x), x.dtype)[0]

    def parts(self, x: Tensor) -> Tensor:
        return self._project(self._inputs(x), x.dtype, may_split=True)

    def after_norm(
        self, update: Tensor, residual: Tensor, norm: Norm, *, gated: bool = False
    ) -> tuple[Tensor, Tensor]:
        if update.shape[:2] == (1, 1):
            total = torch.empty_like(residual)
            prologue = (residual.contiguous(), total, *norm)
            return products.matvec(update[0], *self, gated=gated, prologue=prologue), total
        if self.quantises(len(residual)):
            x, total = products.norm_and_quantise(update, residual, norm)
        else:
            normed, total = fused.add_rms_norm(update, residual, norm)
            x = Tokens(normed)
        return self._project(x, residual.dtype, gated=gated)[0], total

    def parts_after_gating(self, gate_up: Tensor) -> Tensor:
        """`parts` of SiLU(gate) * values, for so many tokens that they are quantised."""
        return self._project(products.quantise(gate_up, gated=True), gate_up.dtype, may_split=True)

    def quantises(self, num_tokens: int) -> bool:
        return self.matrix.rounds_inputs and num_tokens > MAX_TOKENS_IN_16_BITS

    def uses_torch(self, num_tokens: int, dtype: torch.dtype) -> bool:
        return self.quantises(num_tokens) and products.suits_torch(num_tokens, self.matrix, dtype)

    def _inputs(self, x: Tensor) -> Tokens:
        return products.quantise(x) if self.quantises(len(x)) else Tokens(x.contiguous())

    def _project(
        self, x: Tokens, dtype: torch.dtype, *, gated: bool = False, may_split: bool = False
    ) -> Tensor:
        num_tokens = len(x.values)
        if num_tokens == 1:
            return products.matvec(x.values, *self, gated=gated)[None]
        if not self.uses_torch(num_tokens, dtype):
            return products.matmul(x, *self, dtype, gated=gated, may_split=may_split)
        out = products.torch_matmul(x, *self, dtype)
        return (fused.silu_multiply(out) if gated else out)[None]


class Fp8MLP(NamedTuple):
    """A `GatedMLP` that gates and quantises in one pass, where torch's product cannot gate."""

    gate_up: Fp8Linear
    down: Fp8Linear

    def __call__(
        self, update: Tensor, residual: Tensor, norm: Norm, slots: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        num_tokens = len(residual)
        if self.gate_up.uses_torch(num_tokens, residual.dtype) and self.down.quantises(num_tokens):
            gate_up, total = self.gate_up.after_norm(update, residual, norm)
            return self.down.parts_after_gating(gate_up), total
        return GatedMLP(*self)(update, residual, norm)
