"""Keep fp8 weights as they are stored, quantise others one tensor at a time, or dequantise."""

import functools
import math
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from pagedkv.engine.layers import FeedForward, Matrix, Projection
from pagedkv.engine.layers.values import SCALE_BLOCK
from pagedkv.engine.model.schemes import Scheme
from pagedkv.engine.model.settings import warn
from pagedkv.engine.model.storage import (
    FLOAT_FORMATS,
    FLOATS,
    Rows,
    Storage,
    Stored,
    check_new_shape,
    check_shape,
    named,
    not_float,
)
from pagedkv.engine.model.stored import StoredTensor
from pagedkv.engine.quantization.scales import FP8, Block, dequantise, quantise, spread
from pagedkv.errors import CheckpointError, InvalidArgumentError
from pagedkv.gpu import runtime

FP8_FORMAT = "F8_E4M3"
MIN_CAPABILITY = 89
SQUARE = Block(SCALE_BLOCK, SCALE_BLOCK)
SCALE_NAMES = ("weight_scale_inv", "weight_scale")  # the values are multiplied by either
# Each token gets a scale of its own, which is closer than such a one for all.
INPUT_SCALE_NAMES = ("input_scale", "activation_scale")
NEVER_QUANTISED_HERE = ("lm_head", ".gate", ".shared_expert_gate")  # their errors choose tokens


def has_fp8_products(device: torch.device, dtype: torch.dtype) -> bool:
    is_16_bit = dtype.itemsize == 2
    return (
        is_16_bit
        and runtime.has_triton(device)
        and runtime.hardware(device).capability >= MIN_CAPABILITY
    )


class Fp8Storage(Storage):
    """Without fp8 products, each weight is dequantised into the model's dtype.

    So is a product whose parts are not all quantised. `stored` is `None` for random weights.
    """

    def __init__(
        self, device: torch.device, dtype: torch.dtype, scheme: Scheme, stored: Stored | None
    ) -> None:
        super().__init__(device, dtype)
        self._scheme, self.rounds_inputs = scheme, scheme.rounds_inputs
        self._stored = stored if scheme.is_stored else None
        self._keeps_fp8 = has_fp8_products(device, dtype)
        if device.type == "cuda" and not self._keeps_fp8:
            warn(
                "fp8 weights are dequantised, and so save no memory or time: fp8 products need "
                "a 16-bit dtype, Triton, and an NVIDIA card of compute capability 8.9 or more"
            )
        self._blocks: dict[str, Block] = {}  # of each quantised part
        self._scales: dict[str, tuple[Tensor, Block]] = {}  # of each part that stays in fp8

    def matrix(self, modules: Rows, inputs: int) -> Matrix:
        parts = named(modules, "weight")
        found = {name: self._block_of(name, (rows, inputs)) for name, rows in parts.items()}
        blocks = {name: block for name, block in found.items() if block is not None}
        self._blocks |= blocks
        if not self._keeps_fp8 or len(blocks) < len(parts):
            return super().matrix(modules, inputs)

        # The parts share one grid of scales, which is as fine as any of them needs.
        columns = min(block.columns for block in blocks.values())
        rows = math.gcd(*parts.values(), *(block.rows for block in blocks.values()))
        grid = Block(rows if columns < inputs else 1, columns)
        weight = self.stack(parts, inputs, dtype=FP8)
        scales = torch.empty(grid.counts(weight.shape), device=self.device, dtype=torch.float32)
        views = scales.split_with_sizes([size // grid.rows for size in parts.values()])
        self._scales |= {name: (view, grid) for name, view in zip(parts, views, strict=True)}
        return Matrix(weight, scales, self.rounds_inputs)

    def projection(self, matrix: Matrix, bias: Tensor | None) -> Projection:
        if matrix.scales is None:
            return super().projection(matrix, bias)
        from pagedkv.engine.quantization.linear import Fp8Linear  # it needs Triton

        return Fp8Linear(matrix, bias)

    def mlp(self, gate_up: Projection, down: Projection) -> FeedForward:
        if self._keeps_fp8:
            from pagedkv.engine.quantization.linear import Fp8Linear, Fp8MLP

            if isinstance(gate_up, Fp8Linear) and isinstance(down, Fp8Linear):
                return Fp8MLP(gate_up, down)
        return super().mlp(gate_up, down)

    def check(self, name: str, stored: Stored, folder: Path) -> list[str]:
        if self._stored is None or name not in self._blocks:
            return super().check(name, stored, folder)
        return with_its_scales(name, stored)

    def read(self, name: str, stored: Stored) -> None:
        if self._stored is None or name not in self._blocks:
            super().read(name, stored)
            return
        self._put(name, stored[name].read(), _scales_of(name, stored).read())

    def fill(self, name: str, values: Tensor) -> None:
        if name in self._blocks:
            self._put(name, *quantise(values.to(self.device), self._blocks[name]))
        else:
            super().fill(name, values)

    def scales(self) -> dict[str, Tensor]:
        return {
            _sibling(name, "weight_scale"): spread(
                view, grid, self._blocks[name], self.parts[name].shape
            )
            for name, (view, grid) in self._scales.items()
        }

    def take_quantised(self, given: dict[str, Tensor]) -> list[Callable[[], None]]:
        """Floats are quantised in the same blocks as before. fp8 values bring their scales."""
        writes: list[Callable[[], None]] = []
        for name, block in self._blocks.items():
            for unused in INPUT_SCALE_NAMES:
                given.pop(_sibling(name, unused), None)
            names = [_sibling(name, each) for each in SCALE_NAMES]
            scales = [given.pop(each) for each in names if each in given]
            values = given.pop(name, None)
            if values is not None:
                check_new_shape(name, values, self.parts[name].shape)
            if values is not None and values.dtype == FP8 and len(scales) == 1:
                _check_new_scales(name, scales[0], block.counts(values.shape))
                writes.append(functools.partial(self._put, name, values, *scales))
            elif values is not None and values.dtype in FLOATS and not scales:
                writes.append(functools.partial(self.fill, name, values))
            elif values is not None or scales:
                raise InvalidArgumentError(
                    f"{name} is quantised, so it takes floats alone, or {FP8} values with "
                    f"{' or '.join(names)} in the same call"
                )
        return writes

    def _put(self, name: str, values: Tensor, scales: Tensor) -> None:
        block, values = self._blocks[name], values.to(self.device)
        scales = scales.to(self.device, torch.float32).reshape(block.counts(values.shape))
        if name not in self._scales:
            self.parts[name].copy_(dequantise(values, scales, block))
            return
        self.parts[name].copy_(values)
        view, grid = self._scales[name]
        view.copy_(scales if grid == block else spread(scales, block, grid, values.shape))

    def _block_of(self, name: str, shape: tuple[int, int]) -> Block | None:
        """What shares a scale in this part, if it is quantised."""
        channel = Block(1, shape[1])
        if self._stored is None:
            module = name.removesuffix(".weight")
            if module.endswith(NEVER_QUANTISED_HERE) or self._scheme.ignores(module):
                return None
            return SQUARE if self._scheme.has_blocks else channel
        tensor = self._stored.get(name)
        if tensor is None or tensor.format != FP8_FORMAT:
            return None
        check_shape(tensor, name, shape)
        scales = _scales_of(name, self._stored)
        if math.prod(scales.shape) == 1:
            return Block(*shape)
        if scales.shape in ([shape[0]], [shape[0], 1]):
            return channel
        if scales.shape == list(SQUARE.counts(shape)):
            return SQUARE
        raise CheckpointError(
            f"{scales.path}: {scales.name} has shape {scales.shape}, which is not one scale for "
            f"the weight {list(shape)}, for each row, or for each block of {list(SQUARE)}"
        )


def with_its_scales(name: str, stored: Stored) -> list[str]:
    """The tensors that an fp8 weight accounts for."""
    inputs = (_sibling(name, each) for each in INPUT_SCALE_NAMES)
    return [name, _scales_of(name, stored).name, *inputs]


def _scales_of(name: str, stored: Stored) -> StoredTensor:
    names = [_sibling(name, each) for each in SCALE_NAMES]
    scales = next((stored[each] for each in names if each in stored), None)
    if scales is None:
        raise CheckpointError(
            f"{stored[name].path}: the weight {name} is fp8, but {' or '.join(names)} is missing"
        )
    if scales.format not in FLOAT_FORMATS:
        raise not_float(scales)
    return scales


def _check_new_scales(name: str, scales: Tensor, counts: tuple[int, int]) -> None:
    sizes, wanted = ([size for size in each if size != 1] for each in (scales.shape, counts))
    if scales.dtype not in FLOATS or sizes != wanted:
        raise InvalidArgumentError(
            f"the scales of {name} must be floats of shape {list(counts)} as before, not "
            f"{scales.dtype} of shape {list(scales.shape)}"
        )


def _sibling(name: str, parameter: str) -> str:
    return name.removesuffix("weight") + parameter
