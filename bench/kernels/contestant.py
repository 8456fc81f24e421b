"""What the benchmark needs to know about a way to compute attention."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from pagedkv.tuning.cases import Case
from pagedkv.tuning.inputs import TOLERANCE, Inputs

# From one copy of the K and V caches to [tokens, heads, dim], in any shape with that order, or in
# consecutive parts. None from a call that computes no attention, such as a plan's update.
Attend = Callable[[Tensor, Tensor], Tensor | tuple[Tensor, ...] | None]

# "ours" is what a suite is about, "variant" another use of pagedkv, "peer" a rival that counts
# towards the best peer, and "aside" one that is shown only.
Role = Literal["ours", "variant", "peer", "aside"]


class UnsupportedError(Exception):
    """The contestant does not claim to handle this case."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnsupportedError(reason)


@dataclass(frozen=True)
class Contestant:
    """Several may share a name, with different settings. Tables show the fastest of them."""

    name: str
    role: Role
    prepare: Callable[..., Attend]  # from Inputs and the settings; does the untimed planning
    settings: dict[str, Any] = field(default_factory=dict)
    adapt: Callable[[Case], Case] | None = None  # the case that it runs in place of the suite's
    tolerance: float = TOLERANCE
    min_calls: int | None = None  # in its graph, if the case's size is no guide

    @property
    def is_ours(self) -> bool:
        return self.role in ("ours", "variant")

    def own_case(self, case: Case) -> Case:
        return self.adapt(case) if self.adapt else case

    def bind(self, inputs: Inputs) -> Attend:
        return self.prepare(inputs, **self.settings)
