"""A user's object in an option, which a flag can only name."""

import pkgutil
from typing import Any

from pagedkv.errors import InvalidArgumentError


def resolve(given: Any, prefix: str = "") -> Any:
    """An object as it is, or one that "module:name" names, or makes if it names a class."""
    if not isinstance(given, str):
        return given
    try:
        named = pkgutil.resolve_name(given)
        return named() if isinstance(named, type) else named
    except (ValueError, ImportError, AttributeError, TypeError) as error:
        raise InvalidArgumentError(f"{prefix}{given!r} cannot be loaded: {error}") from error
