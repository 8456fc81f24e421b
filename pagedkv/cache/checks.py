"""Checks of arguments and invariants, shared by the cache and the scheduler."""

from __future__ import annotations

import math
import numbers
import operator
from array import array
from collections.abc import Iterable
from typing import Any

from pagedkv.errors import InvalidArgumentError, InvariantError


def as_integer(name: str, value: Any, *, low: int | None = 0, high: int | None = None) -> int:
    """`value` as a plain int in [low, high]. NumPy's integers pass; floats and bools do not."""
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise InvalidArgumentError(f"{name} must be an integer, not {value!r}")
    if low is not None and number < low:
        raise InvalidArgumentError(f"{name} must be at least {low}, not {number}")
    if high is not None and number > high:
        raise InvalidArgumentError(f"{name} must be at most {high}, not {number}")
    return number


def as_ids(name: str, values: Iterable[int]) -> array[int]:
    """A compact copy of token ids or block ids, from any iterable, array or tensor."""
    try:
        # Through a list, because `array` would read bytes as raw memory.
        return array("Q", values.tolist() if hasattr(values, "tolist") else list(values))
    except (TypeError, OverflowError) as error:
        raise InvalidArgumentError(
            f"{name} must be a flat sequence of integers from 0 up ({error})"
        ) from None


def as_share(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise InvalidArgumentError(f"{name} must be a number from 0 to 1, not {value!r}")
    return float(value)


def as_rank(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or math.isnan(value):
        raise InvalidArgumentError(f"{name}.rank must return a number, not {value!r}")
    return float(value)


def check_policy(name: str, policy: object) -> None:
    if isinstance(policy, type) or not callable(getattr(policy, "rank", None)):
        raise InvalidArgumentError(f"{name} must be an object with a rank method, not {policy!r}")


def check_hashable(name: str, value: object) -> None:
    try:
        hash(value)
    except TypeError:
        raise InvalidArgumentError(f"{name} must be hashable, not {type(value).__name__}") from None


def ensure(condition: bool, fault: str) -> None:
    """Like `assert`, but typed, and it survives `python -O`."""
    if not condition:
        raise InvariantError(fault)
