"""Allocate weights, and fill them by the names that they have in a checkpoint."""

from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from pagedkv.engine.layers import FeedForward, GatedMLP, Linear, Matrix, Projection
from pagedkv.engine.model.stored import StoredTensor
from pagedkv.errors import CheckpointError, InvalidArgumentError

FLOAT_FORMATS = ("F16", "BF16", "F32", "F64")
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

Rows = Mapping[str, int]  # the names of some tensors or modules, and the rows of each
Stored = Mapping[str, StoredTensor]


class Storage:
    """Keeps weights in the model's dtype. Another format is a subclass.

    `parts` has a view of the empty weights for each tensor name in a checkpoint.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.parts: dict[str, Tensor] = {}
        self.rounds_inputs = False

    def stack(self, rows: Rows, *row_shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """One tensor that holds the named ones end to end, so that one product serves them all."""
        sizes = list(rows.values())
        stack = torch.empty(sum(sizes), *row_shape, device=self.device, dtype=dtype or self.dtype)
        self.parts.update(zip(rows, stack.split_with_sizes(sizes), strict=True))
        return stack

    def matrix(self, modules: Rows, inputs: int) -> Matrix:
        """The weights of these modules, end to end."""
        return Matrix(self.stack(named(modules, "weight"), inputs))

    def linear(self, modules: Rows, inputs: int, *, bias: bool = False) -> Projection:
        matrix = self.matrix(modules, inputs)
        return self.projection(matrix, self.stack(named(modules, "bias")) if bias else None)

    def projection(self, matrix: Matrix, bias: Tensor | None) -> Projection:
        return Linear(matrix.weight, bias)

    def mlp(self, gate_up: Projection, down: Projection) -> FeedForward:
        return GatedMLP(gate_up, down)

    def check(self, name: str, stored: Stored, folder: Path) -> list[str]:
        """Refuse a part that `read` could not read. Return the tensors that it accounts for."""
        if name not in stored:
            raise CheckpointError(f"the weight {name} is missing from {folder}")
        if stored[name].format not in FLOAT_FORMATS:
            raise not_float(stored[name])
        check_shape(stored[name], name, self.parts[name].shape)
        return [name]

    def read(self, name: str, stored: Stored) -> None:
        self.fill(name, stored[name].read())

    def fill(self, name: str, values: Tensor) -> None:
        self.parts[name].copy_(values)

    def scales(self) -> dict[str, Tensor]:
        """Those of the parts that are kept quantised, as a checkpoint would have them."""
        return {}

    def take_quantised(self, given: dict[str, Tensor]) -> list[Callable[[], None]]:
        """Remove the new values of quantised parts from `given`, and return what writes them."""
        return []


def named(modules: Rows, parameter: str) -> Rows:
    return {f"{module}.{parameter}": size for module, size in modules.items()}


def check_shape(tensor: StoredTensor, name: str, shape: tuple[int, ...]) -> None:
    if tensor.shape != list(shape):
        raise CheckpointError(
            f"{tensor.path}: the weight {name} has shape {tensor.shape}, "
            f"but config.json implies {list(shape)}"
        )


def check_new_shape(name: str, value: Tensor, shape: torch.Size) -> None:
    if value.shape != shape:
        raise InvalidArgumentError(
            f"{name} has shape {list(value.shape)}, but the model's has {list(shape)}"
        )


def not_float(tensor: StoredTensor) -> CheckpointError:
    return CheckpointError(
        f"{tensor.path}: the weight {tensor.name} is {tensor.format}, "
        "but only float weights are supported"
    )
