"""The layers that the decoder calls. Each picks its Triton kernel or its plain-torch reference."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from pagedkv.engine.layers import reference
from pagedkv.engine.layers.protocols import Projection
from pagedkv.engine.layers.values import Dense, Norm, Rope, Scale
from pagedkv.gpu import runtime


def by_device(kernels: str, plain: ModuleType) -> Callable[[torch.device], ModuleType]:
    """Chooses the module named `kernels` on a GPU with Triton. `plain` has the same functions."""
    return functools.cache(
        lambda device: importlib.import_module(kernels) if runtime.has_triton(device) else plain
    )


implementation = by_device("pagedkv.engine.layers.fused", reference)


class Linear(Dense):
    """A `Projection` whose weight has the dtype of its inputs."""

    __slots__ = ()

    def __call__(self, x: Tensor) -> Tensor:
        return implementation(x.device).linear(x, self)

    def parts(self, x: Tensor) -> Tensor:
        return implementation(x.device).linear_parts(x, self)

    def after_norm(
        self, update: Tensor, residual: Tensor, norm: Norm, *, gated: bool = False
    ) -> tuple[Tensor, Tensor]:
        return implementation(update.device).norm_linear(update, residual, norm, self, gated)


def linear(x: Tensor, projection: Projection) -> Tensor:
    """Project `x`, which is [tokens, inputs]."""
    return projection(x)


def linear_parts(x: Tensor, projection: Projection) -> Tensor:
    """As `linear`, but as terms [parts, tokens, outputs] that are still to be added up.

    A product with few outputs fills a GPU only if its sum is split, and the norm that follows it
    adds the parts at next to no cost.
    """
    return projection.parts(x)


def add_rms_norm(update: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """Add `update`'s parts to `residual` [tokens, hidden]. Return that normalised, and as it is."""
    return implementation(update.device).add_rms_norm(update, residual, norm)


def norm_linear(
    update: Tensor, residual: Tensor, norm: Norm, projection: Projection, *, gated: bool = False
) -> tuple[Tensor, Tensor]:
    """As `add_rms_norm`, but project the normalised sum.

    If `gated`, the projection's outputs are a gate followed by as many values, and the result is
    SiLU(gate) * values.
    """
    return projection.after_norm(update, residual, norm, gated=gated)


def rope_and_write_kv(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    rope: Rope,
    *,
    k_scale: Scale = None,
    v_scale: Scale = None,
) -> Tensor:
    """Apply `rope` to `q` and `k`, store `k` and `v` at `slots`, and return the new `q`.

    `q`, `k` and `v` are [tokens, heads, head_dim], and are not changed. Slot -1 writes nothing. A
    cache stores value / scale, which an fp8 cache saturates at its largest finite number.
    """
    return implementation(q.device).rope_and_write_kv(
        q, k, v, k_cache, v_cache, slots, rope, k_scale, v_scale
    )
