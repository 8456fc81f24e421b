"""Give a transformers model that was built on the host its fp8 weights, and move it.

transformers renames and stacks tensors, and would cast fp8 ones without their scales. So it loads
NaN in their place, and they are then read into the rows that it gave them.
"""

import contextlib
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pagedkv.engine.layers import Matrix
from pagedkv.engine.model.fp8_storage import Fp8Storage
from pagedkv.engine.model.from_transformers.checkpoint_names import checkpoint_views, on_meta
from pagedkv.engine.model.from_transformers.fp8_modules import Fp8Experts, Fp8Module
from pagedkv.engine.model.from_transformers.fused import experts
from pagedkv.engine.model.from_transformers.fused.probe import UnknownFormError, is_untouched
from pagedkv.engine.model.from_transformers.fused.projections import SIBLINGS, end_to_end, lay_out
from pagedkv.engine.model.schemes import Scheme
from pagedkv.engine.model.settings import warn
from pagedkv.engine.model.storage import Stored, check_new_shape
from pagedkv.errors import CheckpointError, InvalidArgumentError

# Latent attention reads the first as a matrix. The errors of the others choose experts, or add up
# in a recurrent state.
_KEPT_IN_FLOATS = re.compile(r"\.(kv_b_proj|gate|router|shared_expert_gate|in_proj_(a|b|ba))\.")
_IN_A_LAYER = re.compile(r"\.\d+\.")
_ALIGNED_ROWS = 16  # of each sibling, so that the next one's rows and scales begin aligned


class _Stack(NamedTuple):
    """A weight of the model as one matrix, and the checkpoint's tensors that lie in its rows."""

    rows: dict[str, int]
    shape: torch.Size
    is_transposed: bool

    @property
    def inputs(self) -> int:
        return self.shape[-2 if self.is_transposed else -1]

    def split(self, weight: Tensor) -> dict[str, Tensor]:
        matrix = (weight.mT if self.is_transposed else weight).detach().flatten(0, -2)
        return dict(zip(self.rows, matrix.split([*self.rows.values()]), strict=True))


class ModuleStorage(Fp8Storage):
    """A weight stays in fp8 where our products can run it, and is else dequantised in place."""

    def __init__(
        self, device: torch.device, dtype: torch.dtype, scheme: Scheme, stored: Stored | None
    ) -> None:
        super().__init__(device, dtype, scheme, stored)
        self._stacks: dict[str, _Stack] = {}  # of each quantised weight, by its name in the model
        # Of all experts in one tensor under another name: the weight, and whether it is transposed.
        self._renamed: dict[str, tuple[str, bool]] = {}

    def place(self, model: nn.Module) -> None:
        self._stacks = self._find_stacks(model)
        if not self._stacks and not self._scheme.is_stored:
            raise InvalidArgumentError(
                f"quantization is 'fp8', but the layers of {type(model).__name__} have no "
                "nn.Linear and no experts that it could quantise"
            )
        kept = self._replace_modules(model) if self._keeps_fp8 else set()
        lay_out(model.to(self.device))
        for weight, stack in self._stacks.items():
            if weight not in kept:
                parts = stack.split(model.get_parameter(weight))
                self.parts |= parts
                self._blocks |= self._blocks_of(stack)
                self._load(parts)
        for name, parameter in model.named_parameters() if self._stored else ():
            if parameter.ndim > 1 and parameter.amax().isnan():
                raise CheckpointError(
                    f"transformers rearranges the weight {name} while loading, which is not "
                    "supported for fp8 values"
                )

    def take_quantised(self, given: dict[str, Tensor]) -> list[Callable[[], None]]:
        for name, (weight, is_transposed) in self._renamed.items():
            if name in given and weight not in given and given[name].ndim == 3:
                values = given.pop(name)
                given[weight] = values.mT if is_transposed else values
        for weight, stack in self._stacks.items():
            if weight in given and weight not in stack.rows:
                check_new_shape(weight, given[weight], stack.shape)
                if twice := given.keys() & stack.rows.keys():
                    raise InvalidArgumentError(f"{min(twice)} is given twice: also in {weight}")
                given |= stack.split(given.pop(weight))
        return super().take_quantised(given)

    def _find_stacks(self, model: nn.Module) -> dict[str, _Stack]:
        weights = on_meta(model)
        views: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, (weight, view) in checkpoint_views(model, weights).items():
            views[weight][name] = view
        stacks = {}
        for weight, values in weights.items():
            path, _, last = weight.rpartition(".")
            module: Any = model.get_submodule(path)
            of_experts = experts.are_experts(module) and last in experts.weight_names(module)
            is_transposed = of_experts and module.is_transposed
            rows = None if is_transposed else _rows_of(values, views[weight])
            if self._stored is None:
                if not (of_experts or (last == "weight" and _is_product(model, path))):
                    continue
                whole = f"{weight.removesuffix('.weight')}.weight"
                rows = rows or {whole: values.numel() // values.shape[-2 if is_transposed else -1]}
            if rows and self._blocks_of(stack := _Stack(rows, values.shape, is_transposed)):
                stacks[weight] = stack
                for name, view in views[weight].items():
                    if view.ndim == 3 and view.numel() == values.numel():
                        self._renamed[name] = weight, not view.is_contiguous()
        return stacks

    def _blocks_of(self, stack: _Stack) -> dict[str, Any]:
        found = {name: self._block_of(name, (n, stack.inputs)) for name, n in stack.rows.items()}
        return {name: block for name, block in found.items() if block is not None}

    def _replace_modules(self, model: nn.Module) -> set[str]:
        """Returns the weights that stay in fp8."""
        able = {
            weight
            for weight, stack in self._stacks.items()
            if len(self._blocks_of(stack)) == len(stack.rows)
            and model.get_parameter(weight).dtype == self.dtype
        }
        kept: set[str] = set()
        for path in [path for path, _ in model.named_modules()]:
            groups = [[f"{path}.{name}" for name in names] for names in SIBLINGS]
            for group in *groups, [path]:
                paths = [each for each in group if f"{each}.weight" in able]
                paths = [each for each in paths if _is_product(model, each)]
                if paths and _can_join([model.get_submodule(each) for each in paths]):
                    kept |= self._replace_linears(model, paths)
        for path in [path for path, each in model.named_modules() if experts.are_experts(each)]:
            with contextlib.suppress(UnknownFormError):
                kept |= self._replace_experts(model, path, able)
        for weight, _ in model.named_parameters():
            module = model.get_submodule(weight.rpartition(".")[0])
            is_wanted = self._stored is None or weight in self._stacks
            if is_wanted and experts.look_like_experts(module) and not weight.endswith("bias"):
                name = type(module).__name__
                warn(f"{name} keeps 16-bit weights, since our fp8 kernels cannot run it")
                break
        return kept

    def _replace_linears(self, model: nn.Module, paths: list[str]) -> set[str]:
        weights = [f"{path}.weight" for path in paths]
        modules: list[Any] = [*map(model.get_submodule, paths)]
        matrix, biases = self._matrix(model, weights), [each.bias for each in modules]
        if biases[0] is not None:
            end_to_end(biases, self.device)
        ends = itertools.accumulate((each.out_features for each in modules), initial=0)
        for path, bias, span in zip(paths, biases, itertools.pairwise(ends), strict=True):
            model.set_submodule(path, Fp8Module(matrix.rows(*span), bias))
        return set(weights)

    def _replace_experts(self, model: nn.Module, path: str, able: Collection[str]) -> set[str]:
        module = model.get_submodule(path)
        activation = experts.prove_form(module)
        weights = {name: f"{path}.{name}" for name in experts.weight_names(module)}
        if not all(each in able for each in weights.values()):
            return set()
        matrices = {name: self._matrix(model, [weight]) for name, weight in weights.items()}
        model.set_submodule(path, Fp8Experts(module, matrices, activation))
        return set(weights.values())

    def _matrix(self, model: nn.Module, weights: list[str]) -> Matrix:
        stacks = [self._stacks[weight] for weight in weights]
        rows = {name.removesuffix(".weight"): n for each in stacks for name, n in each.rows.items()}
        matrix = self.matrix(rows, stacks[0].inputs)
        for weight, stack in zip(weights, stacks, strict=True):
            self._load(stack.split(model.get_parameter(weight)))
        return matrix

    def _load(self, floats: dict[str, Tensor]) -> None:
        for name, values in floats.items():
            if self._stored is None:
                self.fill(name, values)
            elif name in self._blocks:
                self.read(name, self._stored)


def stand_in(shape: list[int], dtype: torch.dtype) -> Tensor:
    """It takes no memory."""
    return torch.full((), math.nan, dtype=dtype, device="cpu").expand(shape)


def _rows_of(weight: Tensor, views: dict[str, Tensor]) -> dict[str, int] | None:
    """`None` unless the views are matrices that fill the weight, one under the other."""
    rows, offset = {}, 0
    for name, view in sorted(views.items(), key=lambda item: item[1].storage_offset()):
        is_next = view.storage_offset() == offset and view.is_contiguous()
        if not (is_next and name.endswith(".weight") and view.shape[1:] == weight.shape[1:][-1:]):
            return None
        rows[name], offset = len(view), offset + view.numel()
    return rows if weight.ndim > 1 and offset == weight.numel() else None


def _is_product(model: nn.Module, path: str) -> bool:
    module, dotted = model.get_submodule(path), f"{path}."
    is_wanted = _IN_A_LAYER.search(dotted) and not _KEPT_IN_FLOATS.search(dotted)
    return bool(is_wanted) and type(module) is nn.Linear and is_untouched(module)


def _can_join(linears: list[Any]) -> bool:
    are_alike = len({(each.in_features, each.bias is None) for each in linears}) == 1
    return are_alike and not any(each.out_features % _ALIGNED_ROWS for each in linears[:-1])
