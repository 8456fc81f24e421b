"""The grammar of a whole reply, in llguidance's Lark: thinking, and then calls or an answer."""

import dataclasses
import json
import re
from collections.abc import Sequence

from pagedkv.engine.chat import formats, lenient
from pagedkv.engine.chat.dialect import SHORT_ID_LENGTH, Dialect
from pagedkv.engine.chat.formats import Tags
from pagedkv.engine.chat.tools import Tool
from pagedkv.engine.structured.params import ANSWER, JSON_LAYOUT, StructuredOutputsParams, json_text

_ANY = "/(?s:.*)/"


class ReplyGrammar:
    """Each method returns an expression, and notes the rules that it needs."""

    def __init__(self, dialect: Dialect, call_format: str | None) -> None:
        self._dialect = dialect
        self._format = call_format
        self._rules: list[str] = []

    def whole(
        self, thinking: str, options: Sequence[str], answer: StructuredOutputsParams | None
    ) -> StructuredOutputsParams:
        """`answer` is what `@answer` stands for in them."""
        text = "\n".join([f"start: {thinking} ({' | '.join(options)})", *self._rules])
        if answer is None:
            return StructuredOutputsParams(grammar=text)
        return dataclasses.replace(answer, frame=text)

    def thinking(self, tags: Tags | None, *, has_begun: bool) -> str:
        if self._format == "openai":
            analysis = f"{self._header('analysis')} {self._text_until(formats.END)}"
            return f'({analysis} {self._marker(formats.START)} "assistant")?'
        if tags is None:
            return ""
        rest = rf"{self._text_until(tags.end)} /\n{{0,2}}/"
        return rest if has_begun else f"({self._marker(tags.start)} {rest})?"

    def answer(self, *, is_free: bool, has_begun: bool) -> str:
        """Free text holds nothing that the parser would take for a call."""
        if self._format == "openai":
            text = self._text_without(formats.MESSAGE) if is_free else f"@{ANSWER}"
            return text if has_begun else f"{self._header('final')} {text}"
        if not is_free:
            return f"@{ANSWER}"
        if self._format == "llama3_json":
            text = self._text_without(formats.PYTHON_TAG)
            return self._define("TEXT", rf"{text} & ~/\s*[{{\[](?s:.*)/")
        return self._text_without(self._opening)

    def calls(self, tools: Sequence[Tool], *, may_be_many: bool, may_follow_text: bool) -> str:
        if self._format == "openai":  # a call ends the turn
            gap = f'" " {self._marker(formats.CONSTRAIN)} "json" {self._marker(formats.MESSAGE)}'
            start = f'{self._marker(formats.CHANNEL)} "commentary to=functions."'
            return f"{start} {self._named(tools, gap)}"
        if self._format == "llama3_json":
            call = self._object(tools, "parameters")
            more = f'("; " {call})*' if may_be_many else ""
            return f"{self._marker(formats.PYTHON_TAG)}? {call} {more}"

        opening, sample = self._marker(self._opening), self._dialect.sample
        first = self._text_until(self._opening) if may_follow_text else opening
        if self._format == "hermes":
            end = self._marker(formats.CALL_END)
            call = rf'"\n" {self._object(tools, "arguments")} "\n" {end}'
            return f"{first} {call}" + (rf' ("\n" {opening} {call})*' if may_be_many else "")
        if formats.ARGS not in sample:
            call = self._object(tools, "arguments")
            return f'{first} " "? "[" {call}' + (f' (", " {call})* "]"' if may_be_many else ' "]"')
        gap = self._marker(formats.ARGS)
        if formats.CALL_ID in sample:
            gap = f"{self._marker(formats.CALL_ID)} /[a-zA-Z0-9]{{{SHORT_ID_LENGTH}}}/ {gap}"
        call = self._named(tools, gap)
        return f"{first} {call}" + (f" ({opening} {call})*" if may_be_many else "")

    @property
    def _opening(self) -> str:
        return formats.CALLS if self._format == "mistral" else formats.CALL_START

    def _object(self, tools: Sequence[Tool], key: str) -> str:
        """In JSON's own lexemes. The lexer never goes back, and an answer may begin alike."""
        named = self._named(tools, rf'", " "\"{key}\"" ": "', quote='"')
        return self._define("call", rf'"{{" "\"name\"" ": " {named} "}}"')

    def _named(self, tools: Sequence[Tool], gap: str, *, quote: str = "") -> str:
        """A tool's name, `gap`, and arguments that suit that tool."""
        options = []
        for tool in tools:
            layout = JSON_LAYOUT if tool.is_strict else JSON_LAYOUT | lenient.OPTIONS
            schema = {**tool.parameters, "type": "object", "x-guidance": layout}
            if not tool.is_strict:
                schema = lenient.relaxed(schema)
            arguments = self._define("arguments", f"%json {json_text(schema)}")
            options.append(f"{json.dumps(quote + tool.name + quote)} {gap} {arguments}")
        return self._define("named", " | ".join(options))

    def _header(self, channel: str) -> str:
        return f'{self._marker(formats.CHANNEL)} "{channel}" {self._marker(formats.MESSAGE)}'

    def _marker(self, marker: str) -> str:
        token_id = self._dialect.added_ids.get(marker)
        return json.dumps(marker) if token_id is None else f"<[{token_id}]>"

    def _text_until(self, marker: str) -> str:
        """Any text, and then the first `marker`."""
        if marker in self._dialect.added_ids:
            return f"{self._text_without(marker)} {self._marker(marker)}"
        return self._define("text", f"/(?s:.*){_pattern(marker)}/", options="[lazy]")

    def _text_without(self, marker: str) -> str:
        return self._define("TEXT", f"{_ANY} & ~/(?s:.*){_pattern(marker)}(?s:.*)/")

    def _define(self, kind: str, body: str, *, options: str = "") -> str:
        """A name in capitals is a terminal's."""
        name = f"{kind}_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name


def _pattern(marker: str) -> str:
    return re.escape(marker).replace("/", r"\/")
