"""A request for a response, and its items as the messages of a chat."""

import reprlib
from typing import Any, Literal

import pydantic

from pagedkv.engine.chat.messages import Message, join_text_parts
from pagedkv.engine.chat.pieces import REASONING
from pagedkv.engine.sampling import SamplingParams
from pagedkv.errors import InvalidArgumentError
from pagedkv.server.bodies import Body, Conversation, Fields, NamedSchema, ResponseFormat
from pagedkv.server.errors import Refusal

_ONLY_IN_CHAT = {
    "max_tokens",
    "n",
    "prompt_logprobs",
    "prompt_logprobs_start",
    "response_format",
    "return_token_ids",
}
_OUTPUT_DETAILS = {"logprobs", "parsed"}  # of an earlier output's text, which clients send back


class Reasoning(Fields):
    effort: str | None = None
    summary: str | None = None


class TextFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"]

    def in_chats_form(self) -> ResponseFormat:
        has_schema = self.type == "json_schema" or self.schema_ is not None
        return ResponseFormat.model_construct(
            type=self.type, json_schema=self if has_schema else None
        )


class TextOptions(Fields):
    format: TextFormat = TextFormat(type="text", schema=None)


class ResponseBody(Body, Conversation):
    prompt_field = "input"
    format_field = "text.format"

    input: Any
    instructions: str | None = None
    max_output_tokens: int | None = pydantic.Field(None, ge=1)
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    include: list[Literal["reasoning.encrypted_content"]] = pydantic.Field(default_factory=list)

    def model_post_init(self, context: Any) -> None:
        for name in sorted(self.model_fields_set & _ONLY_IN_CHAT):
            raise Refusal(400, f"{name} is not supported", param=name, code="unsupported")
        self.max_tokens = self.max_output_tokens
        self.reasoning_effort = self.reasoning.effort or self.reasoning_effort
        self.include_reasoning = True
        self.response_format = self.text.format.in_chats_form()

    def params(self) -> SamplingParams:
        return self._params(max_tokens=self.max_tokens)

    def field_names(self) -> dict[str, str]:
        return super().field_names() | {"max_tokens": "max_output_tokens"}

    def read_input(self) -> list[Message]:
        items = self.input
        if isinstance(items, str):
            items = [{"role": "user", "content": items}]
        if not isinstance(items, list) or not (items or self.instructions):
            raise Refusal(400, "input must be text, or a list of items", param="input")
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for index, item in enumerate(items):
            try:
                _append(messages, _message_of(item))
            except InvalidArgumentError as error:
                raise Refusal(400, f"input[{index}]: {error}", param="input") from None
        return messages


def _message_of(item: Any) -> Message:
    if not isinstance(item, dict):
        raise InvalidArgumentError("an item must be an object")
    match item.get("type") or "message":
        case "message":
            return {"role": _text(item, "role"), "content": _text(item, "content")}
        case "function_call":
            function = {"name": _text(item, "name"), "arguments": _text(item, "arguments")}
            call = {"id": _text(item, "call_id"), "type": "function", "function": function}
            return {"role": "assistant", "content": None, "tool_calls": [call]}
        case "function_call_output":
            call_id = _text(item, "call_id")
            return {"role": "tool", "tool_call_id": call_id, "content": _text(item, "output")}
        case "reasoning":
            key = "content" if item.get("content") else "summary"
            thinking = _text(item, key) if item.get(key) else None
            return {"role": "assistant", "content": None, REASONING: thinking}
        case other:
            raise InvalidArgumentError(f"the type {reprlib.repr(other)} is not supported")


def _text(item: dict[str, Any], key: str) -> str:
    value = item.get(key)
    if isinstance(value, list):
        value = join_text_parts([_plain(part) for part in value])
    if not isinstance(value, str):
        raise InvalidArgumentError(f"its {key!r} must be text")
    return value


def _plain(part: Any) -> Any:
    if not isinstance(part, dict):
        return part
    part = {key: value for key, value in part.items() if key not in _OUTPUT_DETAILS}
    is_thinking = part.get("type") in ("reasoning_text", "summary_text")
    return part | {"type": "text"} if is_thinking else part


def _append(messages: list[Message], new: Message) -> None:
    """One turn of the assistant's is several items, and many templates take one system message."""
    last: Message = messages[-1] if messages else {"role": None}
    is_preamble = len(messages) == 1 and {last["role"], new["role"]} <= {"system", "developer"}
    if not is_preamble and not last["role"] == new["role"] == "assistant":
        messages.append(new)
        return
    for key in ("content", REASONING):
        if new.get(key):
            last[key] = f"{last[key]}\n\n{new[key]}" if last.get(key) else new[key]
    if "tool_calls" in new:
        last.setdefault("tool_calls", []).extend(new["tool_calls"])
