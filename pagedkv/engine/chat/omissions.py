"""Find the parts of a conversation that a template leaves out. It never says so itself."""

import reprlib
import secrets
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from pagedkv.engine.chat.messages import Message, function_of, with_function
from pagedkv.errors import InvalidArgumentError

Render = Callable[[list[Message], dict[str, Any]], str]

MAX_FIELDS = 64  # counted for each role. Each takes a rendering of the whole conversation.

_CHECKED_BY_TAGS = {"role", "content", "tool_calls"}
_LINKS = {"tool_call_id"}  # most templates pair a call with its result by their order
_ESSENTIAL_FIELDS = {"audio", "function_call", "images"}


class Omission(NamedTuple):
    what: str
    is_essential: bool  # and not a detail that templates leave out on purpose, such as a name


def find_omissions(
    render: Render, messages: list[Message], options: dict[str, Any], text: str
) -> Iterator[Omission]:
    """`text` is what `render` gives for these messages and options."""
    yield from _lost_tags(render, messages, options)
    for name in ("tools", "documents"):
        if options.get(name) and _gives(text, render, messages, _without(options, name)):
            yield Omission(f"the {name}", True)
    fields = {
        (each["role"], key): None
        for each in messages
        for key, value in each.items()
        if key not in _CHECKED_BY_TAGS
        and key not in _LINKS
        and not (isinstance(value, str) and not value)
    }
    if len(fields) > MAX_FIELDS:
        raise InvalidArgumentError(
            f"messages have more than {MAX_FIELDS} kinds of field beside 'role' and 'content'"
        )
    for role, key in fields:
        fewer = [_without(each, key) if each["role"] == role else each for each in messages]
        if _gives(text, render, fewer, options):
            what = f"the {reprlib.repr(key)} of messages with the role {reprlib.repr(role)}"
            yield Omission(what, key in _ESSENTIAL_FIELDS)


def _lost_tags(render: Render, messages: list[Message], options: dict[str, Any]) -> list[Omission]:
    """Searching for a message's own text would prove nothing: "a" is in "assistant" too."""
    secret = f"_{secrets.randbits(64)}_"
    expected: list[Omission] = []

    def tag(text: str, omission: Omission) -> str:
        expected.append(omission)
        return f"{text}{secret}{len(expected) - 1}_"

    tagged = []
    for index, message in enumerate(messages):
        role, message = reprlib.repr(message["role"]), dict(message)
        has_text = bool((message["content"] or "").strip())
        if has_text and "tool_calls" in message:
            omission = Omission("the text that comes with tool calls", False)
            message["content"] = tag(message["content"], omission)
        elif has_text:
            omission = Omission(f"messages[{index}], whose role is {role}", True)
            message["content"] = tag(message["content"], omission)
        if "tool_calls" in message:
            omission = Omission(f"the 'tool_calls' of messages[{index}]", True)
            message["tool_calls"] = [
                with_function(call, name=tag(function_of(call)["name"], omission))
                for call in message["tool_calls"]
            ]
        tagged.append(message)
    found = {rest.partition("_")[0] for rest in render(tagged, options).split(secret)[1:]}
    return [omission for index, omission in enumerate(expected) if str(index) not in found]


def _gives(text: str, render: Render, messages: list[Message], options: dict[str, Any]) -> bool:
    try:
        return render(messages, options) == text
    except InvalidArgumentError:  # the template needs what was taken away
        return False


def _without(fields: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key != name}
