"""What a chat template does with tools and thinking, found by giving it samples."""

import functools
import re
from typing import Any

from pagedkv.engine.chat.calls import suit_calls
from pagedkv.engine.chat.formats import CALL_FORMATS, CALL_START, MISTRAL_TAGS, THINK_TAGS
from pagedkv.engine.chat.messages import Message
from pagedkv.errors import InvalidArgumentError

SHORT_ID_LENGTH = 9  # the only one that Mistral's templates take
THINKING_FIELDS = ("reasoning_content", "thinking", "reasoning")

_SAMPLE = "sample_call"
_RULE = {"role": "system", "content": "sample_rule"}
_QUESTION = {"role": "user", "content": "Why?"}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "A word"}}}
_FUNCTION = {"name": "sample_tool", "description": "A tool", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]


class Dialect:
    """One template with one tokenizer. Each question is put once, when it first comes up."""

    def __init__(self, tokenizer: Any, template: str) -> None:
        self._tokenizer = tokenizer
        self._template = template
        added = tokenizer.backend_tokenizer.get_added_tokens_decoder()
        self.added_ids = {token.content: token_id for token_id, token in added.items()}
        self.special_tokens = {token.content for token in added.values() if token.special}
        self.response_template = getattr(tokenizer, "response_template", None)
        known = (tags for tags in (THINK_TAGS, MISTRAL_TAGS) if self._knows(tags.end))
        self.thinking_tags = next(known, None)
        named = (key for key in THINKING_FIELDS if re.search(rf"""[.'"]{key}\b""", template))
        self.thinking_field = next(named, THINKING_FIELDS[0])

    @functools.cached_property
    def shows_tools(self) -> bool:
        return "sample_tool" in self._try([_QUESTION])

    @functools.cached_property
    def takes_system(self) -> bool:
        return _RULE["content"] in self._try([_RULE, _QUESTION])

    @functools.cached_property
    def drops_system_after_results(self) -> bool:
        """Mistral's older templates write it only if a user's message is the last."""
        text = self._try([_RULE, *_exchange(1, SHORT_ID_LENGTH)])
        return bool(text) and _RULE["content"] not in text

    @functools.cached_property
    def writes_calls(self) -> bool:
        return _SAMPLE in self.sample

    @functools.cached_property
    def takes_parallel_calls(self) -> bool:
        return _SAMPLE + "1" in self._try(_exchange(2, SHORT_ID_LENGTH))

    @functools.cached_property
    def takes_any_id(self) -> bool:
        return _SAMPLE in self._try(_exchange(1, 2 * SHORT_ID_LENGTH))

    @functools.cached_property
    def sample(self) -> str:
        """A conversation with one call, as the template writes it."""
        return self._try(_exchange(1, SHORT_ID_LENGTH))

    @functools.cached_property
    def call_format(self) -> str | None:
        for name, each in CALL_FORMATS.items():
            if re.search(each.sign.replace("NAME", _SAMPLE + "0"), self.sample, re.DOTALL):
                return name
        only_asks_for_it = not self.writes_calls and CALL_START in self._try([_QUESTION])
        return "hermes" if only_asks_for_it else None

    def _knows(self, marker: str) -> bool:
        return marker in self._template or marker in self.added_ids

    def _try(self, messages: list[Message]) -> str:
        """Empty if the template refuses."""
        try:
            return self._render(suit_calls(self._render, messages))
        except InvalidArgumentError:
            return ""

    def _render(self, messages: list[Message]) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=_TOOLS, chat_template=self._template, tokenize=False
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InvalidArgumentError(str(error)) from error


def _exchange(num_calls: int, id_length: int) -> list[Message]:
    calls, results = [], []
    for index in range(num_calls):
        call_id = str(index) * id_length
        function = {"name": f"{_SAMPLE}{index}", "arguments": '{"x": "y"}'}
        calls.append({"id": call_id, "type": "function", "function": function})
        results.append({"role": "tool", "tool_call_id": call_id, "content": "So"})
    return [_QUESTION, {"role": "assistant", "content": None, "tool_calls": calls}, *results]
