"""Learn what a module computes, by running its own code on random numbers in float32.

The code may use only smooth arithmetic and views, and only the probe's tensors. Two such functions
that agree on random inputs agree on all. A clamp, a branch on a value or a weight that we do not
know could act on other inputs alone, so it ends the probe. The code may also branch on a dtype, so
it is told the dtypes that it would really meet, and its casts change no value.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pagedkv.engine.layers import Linear, Norm, Projection
from pagedkv.engine.model.from_transformers import copies
from pagedkv.engine.model.from_transformers.fp8_modules import Fp8Module
from pagedkv.engine.model.from_transformers.fused import ops

TOLERANCE = 2e-5
_SIZES = {"device", "dim", "dtype", "ndim", "shape", "size"}
_CASTS = {"float", "to", "type_as"}
_SMOOTH = {
    *("__getitem__", "cat", "chunk", "contiguous", "flatten", "reshape", "split", "transpose"),
    *("unsqueeze", "view", *_CASTS),
    *("add", "mean", "mul", "neg", "pow", "rms_norm", "rsqrt", "sub", "gelu", "sigmoid", "silu"),
}


class UnknownFormError(Exception):
    """The module is not shown to be of the form that was tried."""


class ProjectingModule(nn.Module):
    """A linear layer that brings its own product."""

    out_features: int

    def projection(self) -> Projection:
        raise NotImplementedError


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any


@contextlib.contextmanager
def recording_calls(model: nn.Module) -> Iterator[dict[nn.Module, list[Call]]]:
    calls: dict[nn.Module, list[Call]] = defaultdict(list)

    def note(module: nn.Module, *call: Any) -> None:
        calls[module].append(Call(*call))

    with contextlib.ExitStack() as stack:
        for module in model.modules():
            stack.callback(module.register_forward_hook(note, with_kwargs=True).remove)
        yield calls


def require(condition: object) -> None:
    if not condition:
        raise UnknownFormError


def require_close(found: Tensor, expected: Tensor) -> None:
    require(found.shape == expected.shape and found.dtype == expected.dtype)
    require(found.numel())  # an expert that got no token has shown nothing
    require(torch.allclose(found, expected, rtol=TOLERANCE, atol=TOLERANCE))


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def is_untouched(module: nn.Module) -> bool:
    """Whether to call it is to run its class's `forward`, and nothing else."""
    is_usual = type(module).__call__ is nn.Module.__call__
    return is_usual and "forward" not in vars(module) and not has_hooks(module)


def is_dense(weight: Tensor, *, flipped: bool = False) -> bool:
    """Whether kernels can read it: no quantised or sharded subclass, and aligned for TMA."""
    is_plain = type(weight) is nn.Parameter and (weight.mT if flipped else weight).is_contiguous()
    return is_plain and (not weight.is_cuda or weight.data_ptr() % 16 == 0)


def as_linear(module: nn.Module) -> Projection | None:
    """`None` for a subclass or an adapter, which may add to the product."""
    if isinstance(module, Fp8Module | ProjectingModule):
        return module.projection()
    if type(module) is not nn.Linear or not is_untouched(module):
        return None
    linear = Linear(module.weight, module.bias)
    return linear if all(map(is_dense, module.parameters())) else None


class Use(NamedTuple):
    """A call of a linear layer, which gave a random `output`."""

    module: nn.Module
    input: Tensor
    output: Tensor


class Probe(TorchFunctionMode):
    """Runs a shallow copy of `module`, whose linear layers and `norms` have random stand-ins."""

    def __init__(self, module: nn.Module, dtype: torch.dtype, norms: Any = ()) -> None:
        super().__init__()
        require(all(map(is_untouched, module.modules())))
        self.linears: list[Use] = []
        self.norms: list[tuple[nn.Module, Norm]] = []
        self._generator = torch.Generator("cpu").manual_seed(0)
        self._dtype = dtype
        self._known: dict[int, tuple[Tensor, Tensor]] = {}  # each, and the same in its real dtype
        self._is_watching = False
        self.twin = copies.shallow_copy(module)
        for name, child in module.named_children():
            if as_linear(child) is not None:
                self.twin = copies.with_forward(self.twin, name, self._linear(child))
            elif child in norms:
                self.twin = copies.with_forward(self.twin, name, self._norm(child))

    def random(self, *shape: int) -> Tensor:
        with self._watching(False):
            values = torch.randn(shape, generator=self._generator, dtype=torch.float32)
        return self.know(values)

    def know(self, tensor: Tensor) -> Tensor:
        with self._watching(False):
            self._known[id(tensor)] = tensor, tensor.to(self._dtype)
        return tensor

    def run(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with self, self._watching(True):
                return self.twin.forward(*args, **kwargs)
        except Exception as error:  # code of another form may fail on stand-ins in any way
            raise UnknownFormError from error

    def ends(self, x: Tensor, output: Any) -> tuple[list[Use], Use]:
        """The linear layers that read `x`, and the only other one, which gave `output`."""
        require(len({use.module for use in self.linears}) == len(self.linears) > 1)
        *first, last = self.linears
        require(all(use.input is x for use in first) and output is last.output)
        return first, last

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__
        if self._is_watching and name == "dtype" and id(args[0]) in self._known:
            return self._as_real(args[0]).dtype
        if not self._is_watching or name in _SIZES:
            return func(*args, **kwargs)
        if func is functional.dropout and not kwargs["training"]:
            return args[0]
        require(name in _SMOOTH and not kwargs.get("inplace") and "out" not in kwargs)
        require(all(id(each) in self._known for each in tensors_in([*args, *kwargs.values()])))
        real = func(*self._as_real(args), **{key: self._as_real(x) for key, x in kwargs.items()})
        if name in _CASTS:
            require(real.dtype in (self._dtype, torch.float32, torch.float64))
            result = args[0] if real is self._as_real(args[0]) else args[0].clone()
        else:
            result = func(*args, **kwargs)
        for pair in zip(tensors_in([result]), tensors_in([real]), strict=True):
            self._known[id(pair[0])] = pair
        return result

    def _as_real(self, x: Any) -> Any:
        if type(x) in (list, tuple):
            return type(x)(map(self._as_real, x))
        return self._known[id(x)][1] if isinstance(x, Tensor) else x

    def _linear(self, module: Any) -> Callable[[Tensor], Tensor]:
        def forward(x: Tensor) -> Tensor:
            self.linears.append(Use(module, x, self.random(*x.shape[:-1], module.out_features)))
            return self.linears[-1].output

        return forward

    def _norm(self, module: Any) -> Callable[[Tensor], Tensor]:
        def forward(x: Tensor) -> Tensor:
            self.norms.append((module, norm := Norm(self.random(x.shape[-1]), 0.5)))
            with self._watching(False):
                return self.know(ops.rms_norm(x, norm))

        return forward

    @contextlib.contextmanager
    def _watching(self, is_on: bool) -> Iterator[None]:
        before, self._is_watching = self._is_watching, is_on
        try:
            yield
        finally:
            self._is_watching = before


def tensors_in(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from tensors_in(value)
        elif isinstance(value, Tensor):
            yield value
