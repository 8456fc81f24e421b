"""What kind of value a caller or a file gave."""

import numbers


def is_integer(value: object) -> bool:
    """True for Python's and numpy's integers, and false for a bool."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_template(source: object) -> bool:
    return isinstance(source, str) and ("{{" in source or "{%" in source)


def kind_of(value: object) -> str:
    return f"a value of type {type(value).__name__}"
