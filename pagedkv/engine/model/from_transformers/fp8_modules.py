"""Modules with fp8 weights, which take the place of a model's own.

Their forward passes dequantise, and are what the start-up check holds the kernels to. They have no
`weight`, so code that would read one fails that check, and does not take fp8 values for floats.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from pagedkv.engine.experts import Experts, reference
from pagedkv.engine.layers import Matrix, Projection
from pagedkv.engine.quantization.scales import values_of


class Fp8Module(nn.Module):
    """A linear layer."""

    values: Tensor
    scales: Tensor

    def __init__(self, matrix: Matrix, bias: nn.Parameter | None = None) -> None:
        super().__init__()
        self.out_features, self.in_features = matrix.weight.shape
        self.rounds_inputs, self.bias = matrix.rounds_inputs, bias
        self.register_buffer("values", matrix.weight, persistent=False)
        self.register_buffer("scales", matrix.scales, persistent=False)

    def matrix(self) -> Matrix:
        return Matrix(self.values, self.scales, self.rounds_inputs)

    def projection(self) -> Projection:
        from pagedkv.engine.quantization.linear import Fp8Linear  # it needs Triton

        return Fp8Linear(self.matrix(), self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, values_of(self.matrix(), x.dtype), self.bias)


class Fp8Experts(nn.Module):
    def __init__(
        self,
        module: Any,
        matrices: dict[str, Matrix],
        activation: Callable[[Tensor], Tensor] | None,
    ) -> None:
        """It takes the biases of `module`, under their names, and frees its weights."""
        super().__init__()
        self.num_experts, self.activation = len(module.down_proj), activation
        self.first, self.second = map(Fp8Module, matrices.values())
        self._bias_names = [f"{name}_bias" for name in matrices]
        for name, bias_name in zip(matrices, self._bias_names, strict=True):
            self.register_parameter(bias_name, getattr(module, bias_name, None))
            delattr(module, name)  # the activation may be its method

    def experts(self) -> Experts:
        first, second = (getattr(self, name) for name in self._bias_names)
        matrices = self.first.matrix(), self.second.matrix()
        return Experts(self.num_experts, *matrices, first, second, self.activation)

    def forward(self, x: Tensor, chosen: Tensor, shares: Tensor, /) -> Tensor:
        choices = reference.adopt(chosen, shares, self.num_experts, None)
        return reference.expert_parts(x, choices, self.experts())[0]
