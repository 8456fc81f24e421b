"""What each layer of a model keeps from one step to the next."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pagedkv.cache.checks import as_integer
from pagedkv.engine.checks import is_number
from pagedkv.errors import InvalidArgumentError


@dataclass(frozen=True)
class KVSpec:
    """An attention layer. Its `window` or `chunk` is a promise that lets older blocks go."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    v_head_dim: int | None = None
    """`head_dim` unless given."""
    window: int | None = None
    """No call of `attend` has a wider `window` than this, or none."""
    chunk: int | None = None
    """A token sees only the keys in its own aligned chunk of so many tokens."""
    latent: bool = False
    """MLA: one head is cached, and its first `v_head_dim` values are V. `attend` takes no `v`."""
    shares: int | None = None
    """The earlier layer whose K and V this one reads. `attend` takes no `k` and no `v`."""
    k_scale: float | None = None
    """An fp8 cache stores K divided by this. Other caches pay it no heed."""
    v_scale: float | None = None
    """The same for V. A latent has only `k_scale`, and a layer that `shares` has its source's."""

    def __post_init__(self) -> None:
        optional = ("v_head_dim", "window", "chunk", "shares")
        for name in ("num_heads", "num_kv_heads", "head_dim", *optional):
            value = getattr(self, name)
            if value is not None or name not in optional:
                number = as_integer(name, value, low=0 if name == "shares" else 1)
                object.__setattr__(self, name, number)
        for name in ("k_scale", "v_scale"):
            if (scale := getattr(self, name)) is not None:
                if not is_number(scale) or not 0 < scale < math.inf:
                    raise InvalidArgumentError(f"{name} must be a positive number, not {scale!r}")
                object.__setattr__(self, name, float(scale))
        if self.num_heads % self.num_kv_heads:
            raise InvalidArgumentError("num_heads must be a multiple of num_kv_heads")
        if self.window is not None and self.chunk is not None:
            raise InvalidArgumentError("give window or chunk, not both")
        if not isinstance(self.latent, bool):
            raise InvalidArgumentError(f"latent must be a bool, not {self.latent!r}")
        if self.latent and (
            self.num_kv_heads > 1 or not 0 < (self.v_head_dim or 0) <= self.head_dim
        ):
            raise InvalidArgumentError(
                "latent needs num_kv_heads=1, and a v_head_dim of at most head_dim"
            )

    @property
    def value_dim(self) -> int:
        return self.v_head_dim or self.head_dim

    @property
    def stored(self) -> tuple[tuple[int, int], ...]:
        """The (heads, head size) of a token's K and V, or of its latent alone."""
        dims = (self.head_dim,) if self.latent else (self.head_dim, self.value_dim)
        return tuple((self.num_kv_heads, dim) for dim in dims)


@dataclass(frozen=True)
class StateSpec:
    """A recurrent or convolution layer, which keeps tensors of fixed `shapes` for each sequence."""

    shapes: tuple[tuple[int, ...], ...]
    dtype: torch.dtype | tuple[torch.dtype, ...]
    """One for all shapes, or one for each."""

    def __post_init__(self) -> None:
        given = self.shapes if isinstance(self.shapes, Sequence) else ()
        if not given or not all(isinstance(shape, Sequence) for shape in given):
            raise InvalidArgumentError(f"shapes must be a tuple of shapes, not {self.shapes!r}")
        shapes = tuple(tuple(as_integer("shapes", n, low=1) for n in shape) for shape in given)
        object.__setattr__(self, "shapes", shapes)
        if isinstance(self.dtype, list):
            object.__setattr__(self, "dtype", tuple(self.dtype))
        dtypes = self.dtypes
        if len(dtypes) != len(shapes) or not all(isinstance(each, torch.dtype) for each in dtypes):
            raise InvalidArgumentError(
                f"dtype must be a torch dtype, or one for each shape, not {self.dtype!r}"
            )

    @property
    def dtypes(self) -> tuple[torch.dtype, ...]:
        return self.dtype if isinstance(self.dtype, tuple) else (self.dtype,) * len(self.shapes)

    @property
    def nbytes(self) -> int:
        """Of one sequence's state."""
        pairs = zip(self.shapes, self.dtypes, strict=True)
        return sum(torch.Size(shape).numel() * dtype.itemsize for shape, dtype in pairs)


LayerSpec = KVSpec | StateSpec


def read_layer_specs(model: Any) -> tuple[LayerSpec, ...]:
    """The model's `layer_specs`, checked, or full attention of its sizes in every layer."""
    specs = getattr(model, "layer_specs", None)
    if specs is None:
        return (KVSpec(model.num_heads, model.num_kv_heads, model.head_dim),) * model.num_layers
    given = tuple(specs) if isinstance(specs, Sequence) else ()
    if not given or not all(isinstance(spec, LayerSpec) for spec in given):
        raise InvalidArgumentError(
            f"model.layer_specs must be a list of KVSpec and StateSpec, not {specs!r}"
        )
    for layer, spec in enumerate(given):
        if not isinstance(spec, KVSpec) or spec.shares is None:
            continue
        owner = given[spec.shares] if spec.shares < layer else None
        if not isinstance(owner, KVSpec) or owner.shares is not None:
            raise InvalidArgumentError(
                f"model.layer_specs[{layer}].shares must be an earlier layer that writes K and V, "
                f"not {spec.shares}"
            )
        if (owner.stored, owner.value_dim) != (spec.stored, spec.value_dim):
            raise InvalidArgumentError(
                f"model.layer_specs[{layer}] shares layer {spec.shares}, so the two must agree in "
                "num_kv_heads, head_dim, v_head_dim and latent"
            )
    return given
