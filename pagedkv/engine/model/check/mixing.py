"""Name the module in which a sequence's values first depend on its neighbours in the batch."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# Of a tensor's norm. Up to here, the first difference between two runs is only rounding.
ROUNDING = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}


class Value(NamedTuple):
    """The sequence's rows of a tensor that went into a module, or came out of it."""

    maker: str  # the module that was running
    rows: Tensor


@contextlib.contextmanager
def recording(model: Any, num_tokens: int, rows: slice) -> Iterator[list[Value]]:
    """Collect values in order. A tensor counts if just one of its sizes is `num_tokens`."""
    values: list[Value] = []
    running = [f"{type(model).__name__}.forward"]
    modules = model.named_modules() if isinstance(model, nn.Module) else ()
    names = {
        module: f"{path} ({type(module).__name__})"
        for path, module in modules
        if path and not isinstance(module, torch.jit.ScriptModule)  # which takes no hooks
    }

    def note(candidates: Any) -> None:
        for value in candidates:
            is_float = isinstance(value, Tensor) and value.dtype in ROUNDING
            if is_float and value.shape.count(num_tokens) == 1:
                by_token = value.movedim(value.shape.index(num_tokens), 0)
                values.append(Value(running[-1], by_token[rows].clone()))

    def enter(module: nn.Module, args: Any) -> None:
        note(args[:1])
        running.append(names.get(module, type(module).__name__))  # a shallow copy shares hooks

    def leave(module: nn.Module, args: Any, output: Any) -> None:
        note(output[:1] if isinstance(output, tuple) else [output])
        running.pop()

    with contextlib.ExitStack() as stack:
        for module in names:
            stack.callback(module.register_forward_pre_hook(enter).remove)
            stack.callback(module.register_forward_hook(leave).remove)
        yield values


def first_mixer(first: list[Value], second: list[Value]) -> str | None:
    """Only the first difference counts, since later layers may magnify a rounding error."""
    for (maker, ours), (other_maker, theirs) in zip(first, second, strict=False):
        if maker != other_maker or ours.shape != theirs.shape:
            return None
        if not torch.equal(ours, theirs):
            error = (ours.float() - theirs.float()).norm() / theirs.float().norm()
            return maker if error > ROUNDING[ours.dtype] else None
    return None
