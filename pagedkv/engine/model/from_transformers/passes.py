"""The forward pass that is under way, which a model's layers reach without an argument.

Not every model hands its keywords on to its layers. Layers are numbered in the order of their
calls, so a module that attends twice, or runs in a loop, has a cache for each call.
"""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol, cast

from torch import Tensor

from pagedkv.engine.model.protocols import Attend
from pagedkv.engine.model.specs import KVSpec, StateSpec
from pagedkv.errors import CheckpointError

States = tuple[Sequence[Tensor], Tensor, Tensor]


class AttentionCall(NamedTuple):
    """Tensors are [1, heads, tokens, dim], as in transformers."""

    module: Any
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Any
    sliding_window: int | None
    options: dict[str, Any]  # for `attend`
    is_latent: bool = False


class Pass(Protocol):
    positions: Tensor
    is_decode: bool

    def attention(self, call: AttentionCall) -> Tensor:
        """The next layer's output [tokens, heads, dim]."""
        ...

    def state(self, spec: StateSpec) -> States:
        """What `attend.state` gives for the next layer."""
        ...


current: ContextVar[Pass] = ContextVar("pagedkv_pass")


@contextlib.contextmanager
def running(this: Pass) -> Iterator[None]:
    token = current.set(this)
    try:
        yield
    finally:
        current.reset(token)


def engine_pass() -> "EnginePass":
    """For the fused layers, which are swapped in after the trace."""
    return cast(EnginePass, current.get())


class EnginePass:
    """Hands each layer's call to `attend`."""

    def __init__(
        self, specs: Sequence[KVSpec | StateSpec], positions: Tensor, attend: Attend
    ) -> None:
        self.positions, self.is_decode = positions, attend.is_decode
        self.slots: Tensor | None = getattr(attend, "slots", None)  # negative for padding
        self.derived: dict[Any, Any] = {}  # what is worked out once for all layers
        self._specs, self._attend = specs, attend
        self._layers = iter(range(len(specs)))

    def attention(self, call: AttentionCall) -> Tensor:
        q, k, v = (part[0].transpose(0, 1) for part in (call.q, call.k, call.v))
        return self.attend(q, k, v, **call.options)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """As `attention`, with tensors [tokens, heads, dim]."""
        layer = self._next_layer()
        spec = cast(KVSpec, self._specs[layer])
        # A model may rotate in float32 and leave it to its attention function to convert.
        keys = None if spec.shares is not None else k.to(v.dtype)
        values = None if spec.shares is not None or spec.latent else v
        return self._attend(layer, q.to(v.dtype), keys, values, window=spec.window, **options)

    def state(self, spec: StateSpec) -> States:
        return self._attend.state(self._next_layer())

    def finish(self) -> None:
        if next(self._layers, None) is not None:
            raise self._changed()

    def _next_layer(self) -> int:
        layer = next(self._layers, None)
        if layer is None:
            raise self._changed()
        return layer

    def _changed(self) -> CheckpointError:
        return CheckpointError(
            f"it ran {len(self._specs)} layers at first, and now runs another number"
        )
