"""OpenAI's forms of a message, brought to the one form that chat templates read."""

import reprlib
from collections.abc import Mapping
from typing import Any

from pagedkv.engine.checks import kind_of
from pagedkv.errors import InvalidArgumentError

Message = dict[str, Any]

_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_ASSISTANT_FIELDS = {
    "audio",
    "function_call",
    "name",
    "reasoning",
    "reasoning_content",
    "refusal",
    "role",
}
_PART_HINTS = {"type", "annotations", "cache_control"}  # they hold none of the conversation


def read_messages(messages: Any) -> list[Message]:
    """New dicts with no empty field but `content`, which is text, or `None` beside tool calls."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidArgumentError("messages must be a list of one or more dicts")
    return [_read_message(each, f"messages[{index}]") for index, each in enumerate(messages)]


def join_text_parts(content: Any) -> Any:
    """A message's content as text, if it comes as OpenAI's list of parts."""
    return "\n".join(map(_part_text, content)) if isinstance(content, list | tuple) else content


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """A tool call's name and arguments. OpenAI nests them, and some templates do not."""
    return call.get("function", call)


def with_function(call: dict[str, Any], **fields: Any) -> dict[str, Any]:
    """A copy of a tool call, with another name or other arguments."""
    function = function_of(call) | fields
    return call | {"function": function} if "function" in call else function


def _read_message(given: Any, name: str) -> Message:
    given = _as_dict(given)
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise InvalidArgumentError(f"{name} must be a dict with a 'role' as text")
    message = {key: value for key, value in given.items() if not _is_empty(value)}
    try:
        content = join_text_parts(given.get("content"))
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"the 'content' of {name}: {error}") from None
    if not isinstance(content, str | None) or (content is None and not _needs_no_text(given)):
        raise InvalidArgumentError(f"the 'content' of {name} must be text, not {kind_of(content)}")
    if isinstance(message.get("refusal"), str):  # what the assistant said in place of an answer
        content = "\n".join(filter(None, [content, message.pop("refusal")]))
    if "tool_calls" in message:
        message["tool_calls"] = _read_calls(message["tool_calls"], name)
    elif content is None:
        content = ""
    return message | {"content": content}


def _needs_no_text(message: Mapping[str, Any]) -> bool:
    """With no `content` at all, a field that we do not know may be where the text went."""
    fields = {key for key, value in message.items() if not _is_empty(value)}
    if "tool_calls" in fields:
        return True
    return message["role"] == "assistant" and ("content" in message or fields <= _ASSISTANT_FIELDS)


def _read_calls(given: Any, name: str) -> list[dict[str, Any]]:
    if not isinstance(given, list | tuple):
        raise InvalidArgumentError(f"the 'tool_calls' of {name} must be a list")
    calls = []
    for call in map(_as_dict, given):
        function = call.get("function", call) if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise InvalidArgumentError(
                f"each of the 'tool_calls' of {name} must name a function, as in "
                '{"function": {"name": "...", "arguments": ...}}'
            )
        calls.append({**call} if function is call else {**call, "function": {**function}})
    return calls


def _part_text(part: Any) -> str:
    kind = part.get("type", "text") if isinstance(part, Mapping) else "text"
    if not isinstance(kind, str) or kind not in _TEXT_KEYS:
        raise InvalidArgumentError(f"a part of type {reprlib.repr(kind)} is not supported")
    if not isinstance(part, Mapping) or not isinstance(part.get(_TEXT_KEYS[kind]), str):
        raise InvalidArgumentError('each part must be {"type": "text", "text": "..."}')
    for key, value in part.items():
        if key != _TEXT_KEYS[kind] and key not in _PART_HINTS and not _is_empty(value):
            raise InvalidArgumentError(f"the key {reprlib.repr(key)} of a part is not supported")
    return part[_TEXT_KEYS[kind]]


def _as_dict(value: Any) -> Any:
    """The openai client returns pydantic objects, which people append to their history."""
    return value.model_dump() if hasattr(value, "model_dump") else value


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, list | tuple) and not value)
