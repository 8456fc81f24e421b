"""What a request may ask of its output, under vLLM's names."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

from pagedkv.engine.checks import kind_of
from pagedkv.errors import GrammarError

if TYPE_CHECKING:
    import numpy as np

MAX_GRAMMAR_BYTES = 2**20
ANSWER = "answer"  # a frame refers to what it encloses as @answer
# With free white space, a model that is unsure what to write fills its budget with that.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_KINDS = ("json", "json_object", "regex", "choice", "grammar")
_SURROGATE = re.compile("[\ud800-\udfff]")


@runtime_checkable
class Constraint(Protocol):
    """Follows one completion. Each of a request's n gets its own, by `copy.deepcopy`."""

    def fill_mask(self, out: "np.ndarray") -> None:
        """Clear the bits of the tokens that may not come next. It may be called twice in a row.

        `out` holds int32 words that are all ones, and token t is bit `t % 32` of word `t // 32`.
        """

    def accept(self, token_id: int) -> None:
        """Hear of the next token, which the last mask allowed."""


class GrammarSource(NamedTuple):
    """All that decides a compiled grammar."""

    kind: str  # json, regex, choice or grammar
    text: str
    frame: str | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """Exactly one of the first five. It is read at once, so changing a schema later does nothing.

    `frame` is a Lark grammar for the whole output, such as thinking and then `@answer`.
    """

    json: Any = None  # a JSON schema as a dict, as text or as a pydantic class; {} is any JSON
    json_object: bool | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # Lark or GBNF
    frame: str | None = None
    source: GrammarSource = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.json_object, bool | None):
            raise GrammarError("structured_outputs: json_object must be True or False")
        given = {kind: getattr(self, kind) for kind in _KINDS} | {
            "json_object": self.json_object or None
        }
        kinds = [kind for kind, value in given.items() if value is not None]
        if len(kinds) != 1:
            raise GrammarError(f"structured_outputs must have exactly one of {', '.join(_KINDS)}")
        kind, value = kinds[0], given[kinds[0]]
        if kind == "json_object":
            kind, value = "json", {"type": "object"}
        if kind == "choice":
            value = json_text(_checked_choices(value))
        elif kind == "json" and not isinstance(value, str):
            value = json_text(_checked_schema(value))
        frame = None if self.frame is None else _checked_text("frame", self.frame)
        object.__setattr__(self, "source", GrammarSource(kind, _checked_text(kind, value), frame))

    def __hash__(self) -> int:
        return hash(self.source)


def json_text(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise GrammarError(f"structured_outputs: the schema is not JSON: {error}") from None


def _checked_schema(schema: Any) -> dict[str, Any]:
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        try:
            return schema.model_json_schema()
        except Exception as error:  # a class's own hooks may raise anything
            message = f"structured_outputs: {schema.__name__} has no JSON schema: {error}"
            raise GrammarError(message) from error
    if not isinstance(schema, Mapping):
        raise GrammarError(f"structured_outputs: json must be a schema, not {kind_of(schema)}")
    return dict(schema)


def _checked_choices(choices: Any) -> Sequence[str]:
    is_list = isinstance(choices, list | tuple) and choices
    if not is_list or not all(isinstance(choice, str) for choice in choices):
        raise GrammarError("structured_outputs: choice must be a list of one or more strings")
    return choices


def _checked_text(kind: str, text: Any) -> str:
    if not isinstance(text, str):
        raise GrammarError(f"structured_outputs: {kind} must be text, not {kind_of(text)}")
    if len(text) > MAX_GRAMMAR_BYTES or len(text.encode(errors="replace")) > MAX_GRAMMAR_BYTES:
        raise GrammarError(f"structured_outputs: {kind} has over {MAX_GRAMMAR_BYTES:,} bytes")
    if _SURROGATE.search(text):
        raise GrammarError(f"structured_outputs: {kind} has a lone surrogate")
    return text.removeprefix("\ufeff") if kind in ("json", "grammar") else text  # a file's BOM
