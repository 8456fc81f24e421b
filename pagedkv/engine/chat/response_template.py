"""Read a reply with the `response_template` that a checkpoint brings, through transformers."""

import json
from collections.abc import Mapping
from typing import Any

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

from pagedkv.engine.chat.arguments import named_call
from pagedkv.engine.chat.pieces import ToolCall, Writer
from pagedkv.engine.chat.source import Source, Waiting
from pagedkv.engine.chat.tools import Tool
from pagedkv.errors import CheckpointError

_CALLS = "tool_calls"
_THINKING = ("reasoning_content", "reasoning", "thinking")


class TemplateReader:
    """From a call that does not parse on, all is content: transformers cannot go on after one."""

    def __init__(self, template: Any, prompt: str, tools: Mapping[str, Tool], out: Writer) -> None:
        try:
            self._template = load_response_template(template)
            schemas: list[Any] = [{"function": tool.function} for tool in tools.values()]
            self._parser = ResponseParser(self._template, prefix=prompt, tools=schemas)
        except ValueError as error:
            raise CheckpointError(f"the tokenizer's response_template: {error}") from None
        self._takes_calls = bool(tools)
        self._out = out
        self._characters: list[str] = []
        self._searched = 0  # the characters before this are known to begin no further call
        self._call_start: int | None = None
        self._has_failed = False
        if any(event["field"] in _THINKING for event in self._parser.initial_events):
            out.marker()

    def read(self, source: Source) -> Waiting[None]:
        """A character at a time, since an error loses the events of the same piece before it."""
        while not self._has_failed:
            character = yield from source.take((yield from source.peek()))
            self._characters += character
            try:
                events = self._parser.feed(character) if character else self._parser.finalize()[1]
            except (ValueError, LookupError, TypeError, RecursionError):
                break
            for event in events:
                if not self._has_failed:
                    self._follow(event, is_whole=bool(character) or not source.is_cut_short)
            if not character:
                break
        if self._call_start is not None:
            self._out.content("".join(self._characters[self._call_start :]))
        yield from source.until((), self._out.content)

    def _follow(self, event: dict[str, Any], *, is_whole: bool) -> None:
        kind, field = event["type"], event["field"]
        if field != _CALLS:
            if kind == "region_chunk":
                (self._out.thinking if field in _THINKING else self._out.content)(event["text"])
            elif field != self._template.implicit:
                self._out.marker()
        elif kind == "region_open":
            self._call_start = self._find_opening()
        elif kind == "region_close":
            calls = _calls_in(event["value"]) if is_whole and self._takes_calls else []
            if not calls or not self._out.has_room(len(calls)):
                self._has_failed = True
                return
            self._out.calls(calls, "")
            self._call_start = None

    def _find_opening(self) -> int:
        """Events do not say where they are, and a call's opening may hold its name."""
        opening, start = self._template.fields[_CALLS].open_re, self._searched
        self._searched = len(self._characters)
        matches = [*opening.finditer("".join(self._characters[start:]))] if opening else []
        return start + (matches[-1].start() if matches else 0)


def _calls_in(value: Any) -> list[ToolCall]:
    calls = []
    for each in value if isinstance(value, list) else [value]:
        function = each.get("function", each) if isinstance(each, dict) else None
        if not isinstance(function, dict):
            return []
        arguments = function.get("arguments", function.get("parameters", {}))
        calls.append(named_call(function.get("name"), json.dumps(arguments, ensure_ascii=False)))
    return [each[0] for each in calls] if all(calls) else []
