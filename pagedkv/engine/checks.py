"""What kind of value a caller or a file gave."""

import numbers

# The built-in types come first, since asking an abstract class takes many times as long.
_INTEGERS = (int, numbers.Integral)
_NUMBERS = (float, int, numbers.Real)


def is_integer(value: object) -> bool:
    """True for Python's and numpy's integers, and false for a bool."""
    return isinstance(value, _INTEGERS) and not isinstance(value, bool)


def is_number(value: object) -> bool:
    """Likewise, with floats."""
    return isinstance(value, _NUMBERS) and not isinstance(value, bool)


def is_template(source: object) -> bool:
    return isinstance(source, str) and ("{{" in source or "{%" in source)


def kind_of(value: object) -> str:
    return f"a value of type {type(value).__name__}"
