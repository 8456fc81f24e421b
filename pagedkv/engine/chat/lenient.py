"""The schema of a tool that is not strict, less what llguidance would refuse it for."""

import json
import re
from typing import Any

from pagedkv.engine.structured.params import json_text

OPTIONS = {"lenient": True, "coerce_one_of": True}  # it then skips the keywords that it lacks
# Look-around, back-references, word boundaries, Python's \Z and JavaScript's [^].
_BEYOND_ITS_PATTERNS = re.compile(r"\(\?<?[=!]|\\[1-9bBkZ]|\[\^\]")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_SMALLEST_BOUND, _LARGEST_BOUND = 1e-18, 1e18  # those beyond are the limits of a type
_DATA = ("const", "enum", "default", "examples")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")


def relaxed(schema: dict[str, Any]) -> dict[str, Any]:
    copy = json.loads(json_text(schema))
    waiting = [copy]
    while waiting:
        part = waiting.pop()
        if isinstance(part, list):
            waiting += part
        elif isinstance(part, dict):
            _relax(part)
            for key, value in part.items():
                if key in _BY_NAME and isinstance(value, dict):
                    waiting += value.values()
                elif key not in _DATA:
                    waiting.append(value)
    return copy


def _relax(schema: dict[str, Any]) -> None:
    if isinstance(pattern := schema.get("pattern"), str) and _BEYOND_ITS_PATTERNS.search(pattern):
        del schema["pattern"]
    keys = schema.get("patternProperties")
    if isinstance(keys, dict) and any(map(_BEYOND_ITS_PATTERNS.search, keys)):
        del schema["patternProperties"]
        schema.pop("additionalProperties", None)  # it would now hold for those keys too
    for name in _BOUNDS:
        bound = schema.get(name)
        is_nonzero = isinstance(bound, int | float) and bound != 0
        if is_nonzero and not _SMALLEST_BOUND <= abs(schema[name]) <= _LARGEST_BOUND:
            del schema[name]
