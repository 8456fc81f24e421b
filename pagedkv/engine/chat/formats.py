"""How each family of models writes its thinking and its tool calls. docs/tools.md shows them."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from pagedkv.engine.chat.arguments import json_calls, named_call, xml_call
from pagedkv.engine.chat.pieces import Writer
from pagedkv.engine.chat.source import Source, Waiting
from pagedkv.engine.chat.tools import NAME_CHARACTERS, Tool

Tools = Mapping[str, Tool]

CALL_START, CALL_END = "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"
CALLS, CALL_ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"

_NAME = re.compile(NAME_CHARACTERS + "*")
_SEPARATOR = re.compile(r"[\s;,]*")
_RECIPIENT = re.compile(rf"\bto=(?:functions\.)?({NAME_CHARACTERS}+)")
_HEADER_START = re.compile(r"<\|start\|>|<\|channel\|>|\bto=|\Z")
_CUT_HEADER = re.compile(r"(<\|start\|>\w*)?(<\|channel\|>\w*)?")


class Tags(NamedTuple):
    """They enclose the thinking at the start of a reply."""

    start: str
    end: str


THINK_TAGS = Tags("<think>", "</think>")
MISTRAL_TAGS = Tags("[THINK]", "[/THINK]")


def read_thinking(source: Source, out: Writer, tags: Tags, *, has_begun: bool) -> Waiting[None]:
    out.content((yield from source.span()))
    if (yield from source.take(tags.start)) or has_begun:
        out.marker()
        yield from source.until((tags.end,), out.thinking)


def read_text(source: Source, out: Writer, tools: Tools) -> Waiting[None]:
    yield from source.until((), out.content)


def read_hermes(source: Source, out: Writer, tools: Tools) -> Waiting[None]:
    while written := (yield from source.until((CALL_START,), out.content)):
        written += yield from source.span()
        body = yield from source.json()
        written += body + (yield from source.span())
        end = yield from source.take(CALL_END)
        is_closed = end or not (yield from source.peek())  # the end may be a stop string
        out.calls(json_calls(body) if is_closed else [], written + end)


def read_xml(source: Source, out: Writer, tools: Tools) -> Waiting[None]:
    while (yield from source.until((CALL_START,), out.content)):
        body, end = yield from source.collect((CALL_END,))
        out.calls(xml_call(body, tools), CALL_START + body + end)


def read_llama(source: Source, out: Writer, tools: Tools) -> Waiting[None]:
    """No marker is needed at the start, so only a tool's name tells a call from other JSON."""
    out.content((yield from source.span()))
    written = ""
    while True:
        body = yield from source.json()
        calls = json_calls(body)
        calls = calls if all(call.name in tools for call in calls) else []
        out.calls(calls, written + body)
        if calls:
            written = yield from source.span(_SEPARATOR)
            if not (yield from source.peek()):
                return
        elif written := (yield from source.until((PYTHON_TAG,), out.content)):
            written += yield from source.span()
        else:
            return


def read_mistral(source: Source, out: Writer, tools: Tools) -> Waiting[None]:
    """Older models write one list of calls, and newer ones each name before its arguments."""
    while written := (yield from source.until((CALLS,), out.content)):
        written += yield from source.span()
        written += (name := (yield from source.span(_NAME)))
        if (yield from source.take(CALL_ID)):
            written += CALL_ID + (yield from source.span(_NAME))
        written += (yield from source.take(ARGS)) + (yield from source.span())
        body = yield from source.json()
        out.calls(named_call(name, body) if name else json_calls(body), written + body)


def read_harmony(source: Source, out: Writer, tools: Tools) -> Waiting[None]:
    """A series of messages, each with a header that says whom it is for."""
    while (yield from source.peek()):
        header, marker = yield from source.collect((MESSAGE, END, CALL, RETURN))
        if marker != MESSAGE:  # what is not followed by a message was no header
            out.content("" if _CUT_HEADER.fullmatch(header) else header)
            if marker:
                out.content("\n")
                out.marker()
            continue
        stray = _HEADER_START.split(header, maxsplit=1)[0]
        if stray.strip():
            out.content(stray)
            header = header.removeprefix(stray)
        recipient = _RECIPIENT.search(header)
        if recipient and recipient[1] != "assistant":
            body, end = yield from source.collect((END, CALL, RETURN))
            calls = named_call(recipient[1], body) if tools else []
            out.calls(calls, header + marker + body + end)
        else:
            out.marker()
            write = out.thinking if CHANNEL + "analysis" in header else out.content
            if (yield from source.until((END, CALL, RETURN), write)) == END:
                write("\n")  # it shows only if another message of the kind follows
            out.marker()


class CallFormat(NamedTuple):
    read: Callable[[Source, Writer, Tools], Waiting[None]]
    markers: tuple[str, ...]
    sign: str  # a pattern for how a template writes a call to NAME in this format


# Under vLLM's names.
CALL_FORMATS = {
    "openai": CallFormat(read_harmony, (CHANNEL, MESSAGE, END), r"to=functions\.NAME"),
    "mistral": CallFormat(read_mistral, (CALLS, CALL_ID, ARGS), r"\[TOOL_CALLS\].{0,20}NAME"),
    "qwen3_xml": CallFormat(read_xml, (CALL_START, CALL_END), r"<tool_call>\s*<function=NAME>"),
    "hermes": CallFormat(read_hermes, (CALL_START, CALL_END), r'<tool_call>\s*\{.{0,60}"NAME"'),
    "llama3_json": CallFormat(read_llama, (PYTHON_TAG,), r'\{"name": "NAME", "parameters"'),
}
