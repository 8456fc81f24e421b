"""Read one tool call's text. What does not parse gives no calls."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from pagedkv.engine.chat.pieces import ToolCall
from pagedkv.engine.chat.tools import NAME_CHARACTERS, Tool

_PUNCTUATION = re.compile(r"[\s,:]*")
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_FUNCTION = re.compile(rf"\s*<function=({NAME_CHARACTERS}+)>(.*)</function>\s*", re.DOTALL)
_PYTHONS_WORDS = {"True": "true", "False": "false", "None": "null"}  # templates write these
_INVALID = object()


def named_call(name: Any, arguments: str) -> list[ToolCall]:
    if isinstance(value := _loaded(arguments), str):  # the model has quoted them, as OpenAI does
        arguments, value = value, _loaded(value)
    if not isinstance(name, str) or not isinstance(value, dict):
        return []
    is_name = re.fullmatch(NAME_CHARACTERS + "+", name)
    has_surrogate = re.search("[\ud800-\udfff]", arguments)  # UTF-8 has no bytes for it
    return [ToolCall(name, arguments.strip())] if is_name and not has_surrogate else []


def json_calls(text: str) -> list[ToolCall]:
    """From an object with a name and arguments, or from a list of them."""
    value = _loaded(text)
    if not isinstance(value, dict | list):
        return []
    calls = [_json_call(each) for each in (_members(text) if isinstance(value, list) else [text])]
    return [each[0] for each in calls] if all(calls) else []


def xml_call(text: str, tools: Mapping[str, Tool]) -> list[ToolCall]:
    """Its values have no quotes, so only the tool's schema tells the text "1" from a number."""
    function = _FUNCTION.fullmatch(text)
    if function is None:
        return []
    name, body, at = function[1], function[2].rstrip(), 0
    schemas = tools[name].parameters.get("properties") if name in tools else None
    members = []
    while parameter := _PARAMETER.match(body, at):
        (key, written), at = parameter.groups(), parameter.end()
        types = set(_types(schemas.get(key) if isinstance(schemas, Mapping) else None))
        literal = _PYTHONS_WORDS.get(written.strip(), written.strip())
        is_text = "string" in types and not (literal == "null" and "null" in types)
        if is_text or _loaded(literal) is _INVALID:
            literal = json.dumps(written, ensure_ascii=False)
        members.append(f"{json.dumps(key, ensure_ascii=False)}: {literal}")
    return named_call(name, "{" + ", ".join(members) + "}") if at == len(body) else []


def _types(schema: Any) -> Iterator[str]:
    if isinstance(schema, Mapping):
        named = schema.get("type")
        yield from map(str, named if isinstance(named, list) else [named])
        for options in (schema.get("anyOf"), schema.get("oneOf")):
            for option in options if isinstance(options, list) else ():
                yield from _types(option)


def _json_call(text: str) -> list[ToolCall]:
    if not text.startswith("{"):
        return []
    members = _members(text)
    fields = {json.loads(key): value for key, value in zip(members, members, strict=True)}
    arguments = fields.pop("arguments" if "arguments" in fields else "parameters", "{}")
    if fields.keys() - {"name", "id", "type"}:  # it would be lost
        return []
    return named_call(json.loads(fields.get("name", "null")), arguments)


def _members(text: str) -> Iterator[str]:
    """The items of a valid array, or an object's keys and values, each as it was written.

    Writing a value anew could round its numbers.
    """
    decoder, end = json.JSONDecoder(), 1
    while (gap := _PUNCTUATION.match(text, end)) and gap.end() < len(text) - 1:
        _, end = decoder.raw_decode(text, gap.end())
        yield text[gap.end() : end]


def _loaded(text: str) -> Any:
    def refuse(word: str) -> NoReturn:
        raise ValueError(f"JSON has no {word}")

    try:
        return json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError):
        return _INVALID
