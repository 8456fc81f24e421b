"""What a request's JSON may hold. Types are checked here, and ranges by `SamplingParams`."""

import reprlib
from typing import Any, Literal, TypeVar

import pydantic
import pydantic_core

from pagedkv.engine.prompts import join_text_parts
from pagedkv.engine.sampling import RequestOutputKind, SamplingParams
from pagedkv.server.errors import Refusal

# In any list or object. Each entry is checked in the event loop, where a million take seconds.
MAX_ENTRIES = 4096

# Fields that describe the caller, and do not ask for anything.
IGNORED = {"user", "metadata", "safety_identifier", "prompt_cache_key"}

# Unsupported features, with the values that turn them off. Clients send those unasked.
TURNED_OFF: dict[str, list[Any]] = {
    "annotations": [[]],
    "best_of": [1],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "include_obfuscation": [False],
    "modalities": [["text"]],
    "parallel_tool_calls": [False, True],
    "response_format": [{"type": "text"}],
    "service_tier": ["auto", "default"],
    "store": [False],
    "suffix": [""],
    "tool_calls": [[]],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "use_beam_search": [False],
}


def _check_size(name: str, value: Any) -> Any:
    if isinstance(value, dict | list) and len(value) > MAX_ENTRIES:
        is_token_ids = isinstance(value, list) and isinstance(value[0], int)
        if not is_token_ids:  # those are checked in the engine's threads
            raise ValueError(f"{name[:64]} has more than {MAX_ENTRIES:,} entries")
    return value


class Fields(pydantic.BaseModel):
    """A JSON object in which null means "not given", and an unknown field is refused."""

    model_config = pydantic.ConfigDict(strict=True, extra="forbid")

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("must be a JSON object")
        _check_size("it", fields)
        return {
            name: _check_size(name, value)
            for name, value in fields.items()
            if value is not None and name not in IGNORED and value not in TURNED_OFF.get(name, ())
        }


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Sampling(Fields):
    """The fields that go to `SamplingParams` as they are."""

    n: int = 1
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    min_tokens: int | None = None
    stop: Any = None
    stop_token_ids: Any = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None


class Body(Sampling):
    """What the two endpoints have in common."""

    model: str | None = None
    logit_bias: dict[str, float] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    priority: int = 0
    cache_salt: str | None = None
    return_token_ids: bool = False

    def _params(self, **options: Any) -> SamplingParams:
        options |= self.model_dump(include=set(Sampling.model_fields), exclude_none=True)
        if self.logit_bias:
            options["logit_bias"] = {_token_id(key): bias for key, bias in self.logit_bias.items()}
        kind = RequestOutputKind.DELTA if self.stream else RequestOutputKind.FINAL_ONLY
        return SamplingParams(output_kind=kind, **options)


class CompletionBody(Body):
    prompt: Any
    max_tokens: int = 16
    logprobs: int | None = None
    echo: bool = False

    @property
    def only_echoes(self) -> bool:
        """Evaluation harnesses score a text by asking for its echo and no new tokens."""
        return self.echo and self.max_tokens == 0

    def params(self) -> SamplingParams:
        return self._params(
            max_tokens=1 if self.only_echoes else self.max_tokens,
            logprobs=self.logprobs,
            prompt_logprobs=self.logprobs if self.echo else None,
        )

    def prompts(self) -> list[dict[str, Any]]:
        first = self.prompt[0] if isinstance(self.prompt, list) and self.prompt else None
        prompts = self.prompt if isinstance(first, str | list) else [self.prompt]
        if not all(isinstance(prompt, str | list) for prompt in prompts):
            message = "prompt must be text, a list of token ids, or a list of those"
            raise Refusal(400, message, param="prompt")
        return [
            {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
            for prompt in prompts
        ]


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: str
    name: str | None = None

    @pydantic.field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        return join_text_parts(content)

    def for_template(self) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role  # OpenAI's newer name for it
        return self.model_dump(exclude_none=True) | {"role": role}


class ChatBody(Body):
    messages: list[Message] = pydantic.Field(fail_fast=True)
    max_tokens: int | None = None
    max_completion_tokens: int | None = pydantic.Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = pydantic.Field(0, ge=0)
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] = pydantic.Field(default_factory=dict)

    def params(self) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        return self._params(
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
        )

    def template_options(self, reserved: set[str]) -> dict[str, Any]:
        """A client may set a template's variables, but none of the `reserved` arguments."""
        for name in sorted(self.chat_template_kwargs.keys() & reserved):
            param = f"chat_template_kwargs.{name}"
            raise Refusal(400, f"{param} is not supported", param=param, code="unsupported")
        switches = {"add_generation_prompt", "continue_final_message"}
        return self.chat_template_kwargs | self.model_dump(include=switches, exclude_none=True)


AnyBody = TypeVar("AnyBody", bound=Body)


def parse(kind: type[AnyBody], data: bytes) -> AnyBody:
    try:
        fields = pydantic_core.from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise Refusal(400, f"the body is not valid JSON: {error}") from None
    try:
        return kind.model_validate(fields)
    except pydantic.ValidationError as error:
        raise _explain(error.errors(include_url=False, include_input=False)[0]) from None


def _explain(fault: pydantic_core.ErrorDetails) -> Refusal:
    param = ".".join(str(part)[:64] for part in fault["loc"]) or None
    if fault["type"] == "extra_forbidden":
        return Refusal(400, f"{param} is not supported", param=param, code="unsupported")
    reason = fault["msg"].removeprefix("Value error, ")
    return Refusal(400, f"{param or 'the body'}: {reason}", param=param)


def _token_id(key: str) -> int:
    try:
        return int(key)
    except ValueError:
        message = f"each key of logit_bias must be a token id, got {reprlib.repr(key)}"
        raise Refusal(400, message, param="logit_bias") from None
