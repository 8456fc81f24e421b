"""The tools that a request offers, in OpenAI's format."""

import inspect
import re
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from pagedkv.engine.checks import kind_of
from pagedkv.errors import InvalidArgumentError

MAX_TOOLS = 1024
NAME_CHARACTERS = r"[\w.:/-]"  # none of them ends a name in any format
_NAME = re.compile(NAME_CHARACTERS + "{1,128}")
_FIELDS: dict[str, tuple[Any, str]] = {
    "description": (str, "text"),
    "parameters": (Mapping, "a JSON schema"),
    "strict": (bool, "true or false"),
}


class Tool(NamedTuple):
    function: dict[str, Any]  # with a name, a description and parameters, which templates count on
    is_strict: bool

    @property
    def name(self) -> str:
        return self.function["name"]

    @property
    def parameters(self) -> Mapping[str, Any]:
        return self.function["parameters"]


def read_tools(given: Any) -> list[Tool]:
    if not isinstance(given, list | tuple | None):
        raise InvalidArgumentError(f"tools must be a list, not {kind_of(given)}")
    if len(given or ()) > MAX_TOOLS:
        raise InvalidArgumentError(f"tools must have at most {MAX_TOOLS:,} entries")
    tools: dict[str, Tool] = {}
    for index, each in enumerate(given or ()):
        tool = _read_tool(each, f"tools[{index}]")
        if tools.setdefault(tool.name, tool) is not tool:
            raise InvalidArgumentError(f"tools[{index}]: another tool is named {tool.name!r} too")
    return list(tools.values())


def read_choice(choice: Any, tools: list[Tool]) -> tuple[list[Tool], bool]:
    """The tools that the model may call, and whether it must."""
    if choice in (None, "auto", "none"):
        return [] if choice == "none" else tools, False
    if choice == "required":
        if not tools:
            raise InvalidArgumentError("tool_choice: a call is required, but there are no tools")
        return tools, True
    if names_one(choice):
        return [_named(choice, tools)], True
    kind = choice.get("type") if isinstance(choice, Mapping) else None
    allowed = choice.get("allowed_tools", choice) if kind == "allowed_tools" else None
    if isinstance(allowed, Mapping) and isinstance(allowed.get("tools"), list):
        named = {tool.name: tool for tool in (_named(each, tools) for each in allowed["tools"])}
        if allowed.get("mode") in ("auto", "required"):
            return read_choice(allowed["mode"], list(named.values()))
    raise InvalidArgumentError(
        "tool_choice must be 'none', 'auto', 'required', a function or allowed_tools, "
        f"got {reprlib.repr(choice)}"
    )


def names_one(choice: Any) -> bool:
    """Such a choice asks for exactly one call."""
    return isinstance(choice, Mapping) and choice.get("type") == "function"


def _named(choice: Any, tools: list[Tool]) -> Tool:
    function = choice.get("function", choice) if isinstance(choice, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    for tool in tools:
        if tool.name == name:
            return tool
    raise InvalidArgumentError(f"tool_choice: none of the tools is named {reprlib.repr(name)}")


def _read_tool(given: Any, place: str) -> Tool:
    if inspect.isroutine(given):
        given = _described(given, place)
    if not isinstance(given, Mapping):
        raise InvalidArgumentError(f"{place} must be a dict, not {kind_of(given)}")
    if (kind := given.get("type", "function")) != "function":
        raise InvalidArgumentError(f"{place}: the type {reprlib.repr(kind)} is not supported")
    function = given.get("function", given)  # only chat completions nest it
    name = function.get("name") if isinstance(function, Mapping) else None
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise InvalidArgumentError(
            f"{place} must have a name of 1 to 128 letters, digits or any of _.:/-, "
            f"got {reprlib.repr(name)}"
        )
    function = {key: value for key, value in function.items() if value is not None}
    for key, (expected, words) in _FIELDS.items():
        if key in function and not isinstance(function[key], expected):
            raise InvalidArgumentError(f"{place}: its {key!r} must be {words}")
    function.pop("type", None)
    is_strict = function.pop("strict", False)
    function.setdefault("description", "")
    function["parameters"] = function.get("parameters") or {"type": "object", "properties": {}}
    return Tool(function, is_strict)


def _described(function: Any, place: str) -> dict[str, Any]:
    """A Python function, by its annotations and docstring."""
    from transformers.utils import chat_template_utils as utils

    try:
        return utils.get_json_schema(function)
    except (utils.DocstringParsingException, utils.TypeHintParsingException) as error:
        raise InvalidArgumentError(f"{place}: {error}") from None
