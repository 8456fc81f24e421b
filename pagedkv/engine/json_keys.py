"""A hook for `json.loads`, for files that people edit."""

from typing import Any


class RivalKeysError(ValueError):
    """A JSON object gives one key two values."""


def without_rival_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A key that was pasted in above its old line would otherwise lose to it in silence."""
    values = dict(pairs)
    if len(values) < len(pairs):
        for key, value in pairs:
            if value is not values[key] and value != values[key]:
                raise RivalKeysError(f"it has the key {key!r} twice, with different values")
    return values
