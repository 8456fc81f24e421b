"""Rewrite an agent's conversation for a template that would refuse it, or leave parts out."""

import hashlib
import json
from typing import Any

from pagedkv.engine.chat.dialect import SHORT_ID_LENGTH, THINKING_FIELDS
from pagedkv.engine.chat.formats import CALL_END, CALL_START
from pagedkv.engine.chat.messages import Message, function_of
from pagedkv.engine.chat.tools import Tool
from pagedkv.errors import InvalidArgumentError

_INSTRUCTIONS = (
    "You can call these tools:\n{tools}\n\n"
    "To call one, write its name and arguments as JSON, like this:\n"
    f'{CALL_START}\n{{{{"name": "the_name", "arguments": {{{{"an_argument": "its value"}}}}}}}}\n'
    f"{CALL_END}\n"
    "Its result will come in the next message. If you need no tool, just answer."
)


def with_tools_described(
    messages: list[Message], tools: list[Tool], *, takes_system: bool
) -> list[Message]:
    text = _INSTRUCTIONS.format(tools="\n".join(_json(tool.function) for tool in tools))
    first, *rest = messages
    if first["role"] in ("system", "developer"):
        return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
    if takes_system:
        return [{"role": "system", "content": text}, *messages]
    return [first | {"content": f"{text}\n\n{first['content'] or ''}"}, *rest]


def with_system_as_users(messages: list[Message]) -> list[Message]:
    """The system message goes before the text of the user's last."""
    first, *rest = messages
    users = [index for index, message in enumerate(rest) if message["role"] == "user"]
    if first["role"] not in ("system", "developer") or not users:
        return messages
    last = rest[users[-1]]
    rest[users[-1]] = last | {"content": f"{first['content']}\n\n{last['content'] or ''}"}
    return rest


def with_calls_as_text(messages: list[Message]) -> list[Message]:
    """Results become a user's text, in one turn, since some templates need turns to alternate."""
    rewritten: list[Message] = []
    follows_result = False
    for message in messages:
        role, text = message["role"], message["content"]
        if "tool_calls" in message:
            lines = filter(None, [text, *map(_call_text, message["tool_calls"])])
            message = _without(message, "tool_calls") | {"content": "\n".join(lines)}
        elif role == "tool":
            message = {"role": "user", "content": f"<tool_response>\n{text}\n</tool_response>"}
        if follows_result and message["role"] == "user":
            message = message | {"content": f"{rewritten.pop()['content']}\n{message['content']}"}
        rewritten.append(message)
        follows_result = role == "tool"
    return rewritten


def with_one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Each of a message's calls becomes a message of its own, which its result follows."""
    rewritten: list[Message] = []
    at = 0
    while at < len(messages):
        message, at = messages[at], at + 1
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            rewritten.append(message)
            continue
        results: dict[str, list[Message]] = {}
        while at < len(messages) and messages[at]["role"] == "tool":
            results.setdefault(str(messages[at].get("tool_call_id")), []).append(messages[at])
            at += 1
        for call in calls:
            rewritten.append(message | {"tool_calls": [call]})
            if own := results.get(str(call.get("id"))):
                rewritten.append(own.pop(0))
            message = {"role": message["role"], "content": None}
        rewritten += (result for left in results.values() for result in left)
    return rewritten


def with_short_ids(messages: list[Message]) -> list[Message]:
    """An id always gives the same short one, so that the next turn hits the prefix cache."""

    def shortened(fields: dict[str, Any], key: str) -> dict[str, Any]:
        if not isinstance(given := fields.get(key), str) or len(given) == SHORT_ID_LENGTH:
            return fields
        digest = hashlib.sha256(given.encode(errors="replace")).hexdigest()
        return fields | {key: digest[:SHORT_ID_LENGTH]}

    return [
        message | {"tool_calls": [shortened(call, "id") for call in message["tool_calls"]]}
        if "tool_calls" in message
        else shortened(message, "tool_call_id")
        for message in messages
    ]


def with_names_first(messages: list[Message]) -> list[Message]:
    """As models write calls. OpenAI's client sorts the keys, and some templates keep its order."""

    def ordered(call: dict[str, Any]) -> dict[str, Any]:
        function = {"name": None} | function_of(call)
        return call | {"function": function} if "function" in call else function

    return [
        message | {"tool_calls": [*map(ordered, message["tool_calls"])]}
        if "tool_calls" in message
        else message
        for message in messages
    ]


def with_thinking_in(field: str, messages: list[Message], *, is_harmony: bool) -> list[Message]:
    """Clients and templates each have their own name for it.

    gpt-oss's template takes the text beside a call for thinking, and refuses to have both.
    """
    rewritten = []
    for message in messages:
        given = (message.get(key) for key in (field, *THINKING_FIELDS))
        thinking = next((text for text in given if text and isinstance(text, str)), None)
        if thinking and message["role"] == "assistant":
            message = _without(message, *THINKING_FIELDS) | {field: thinking}
            if is_harmony and "tool_calls" in message and message["content"]:
                message |= {field: f"{thinking}\n{message['content']}", "content": None}
        rewritten.append(message)
    return rewritten


def _call_text(call: dict[str, Any]) -> str:
    function = function_of(call)
    arguments = function.get("arguments") or {}
    arguments = arguments if isinstance(arguments, str) else _json(arguments)
    name = _json(function["name"])
    return f'{CALL_START}\n{{"name": {name}, "arguments": {arguments}}}\n{CALL_END}'


def _json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"tools and their calls must be JSON: {error}") from None


def _without(message: Message, *keys: str) -> Message:
    return {key: value for key, value in message.items() if key not in keys}
