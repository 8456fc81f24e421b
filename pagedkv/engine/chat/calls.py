"""Templates disagree on the form of a tool call, so each is asked which one it takes."""

import contextlib
import json
import reprlib
from collections.abc import Callable
from typing import Any

from pagedkv.engine.chat.messages import Message, function_of, with_function
from pagedkv.errors import InvalidArgumentError

_SAMPLE_ARGUMENTS = '{"takes": "text"}'


def suit_calls(render: Callable[[list[Message]], str], messages: list[Message]) -> list[Message]:
    """`messages`, with their calls' arguments and missing text as the template wants them.

    Some templates treat no `content` differently from an empty one. Others fail, or write "None".
    """
    if any(message["content"] is None for message in messages):
        with contextlib.suppress(InvalidArgumentError):
            suited = _suit_arguments(render, messages)
            if render(suited).replace("None", "") != render(_with_text(suited)).replace("None", ""):
                return suited
    return _suit_arguments(render, _with_text(messages))


def _with_text(messages: list[Message]) -> list[Message]:
    return [message | {"content": message["content"] or ""} for message in messages]


def _suit_arguments(
    render: Callable[[list[Message]], str], messages: list[Message]
) -> list[Message]:
    """OpenAI sends JSON text. Most templates want an object, and would quote the text again."""
    if not any("tool_calls" in message for message in messages):
        return messages
    with contextlib.suppress(InvalidArgumentError):
        if _SAMPLE_ARGUMENTS in render(_convert_arguments(messages, lambda _: _SAMPLE_ARGUMENTS)):
            return messages
    return _convert_arguments(messages, _parsed_arguments)


def _convert_arguments(
    messages: list[Message], convert: Callable[[dict[str, Any]], Any]
) -> list[Message]:
    """Replace the arguments that are text with what `convert` makes of their function."""

    def converted(call: dict[str, Any]) -> dict[str, Any]:
        function = function_of(call)
        is_text = isinstance(function.get("arguments"), str)
        return with_function(call, arguments=convert(function)) if is_text else call

    return [
        message | {"tool_calls": [*map(converted, message["tool_calls"])]}
        if "tool_calls" in message
        else message
        for message in messages
    ]


def _parsed_arguments(function: dict[str, Any]) -> Any:
    try:
        return json.loads(function["arguments"] or "{}")
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(
            f"messages: the arguments of the call to {reprlib.repr(function['name'])} are not "
            f"JSON: {error}"
        ) from None
