"""What a request's JSON may hold. Types are checked here, and ranges by `SamplingParams`."""

import dataclasses
import reprlib
from typing import Any, ClassVar, Literal, TypeVar

import pydantic
import pydantic_core

from pagedkv.engine.chat.reply import REPLY, ReplyOptions
from pagedkv.engine.sampling import RequestOutputKind, SamplingParams
from pagedkv.engine.sampling.params import MAX_COUNT
from pagedkv.engine.structured import StructuredOutputsParams
from pagedkv.errors import InvalidArgumentError
from pagedkv.server.errors import Refusal, blaming

# In any list or object. Each entry is checked in the event loop, where a million take seconds.
MAX_ENTRIES = 4096
DEFAULT_MAX_TOKENS = 16  # OpenAI's, for completions. A chat reply has no limit.

# Fields that describe the caller, or are hints on speed and billing. No answer depends on them.
IGNORED = {
    "cache_control",
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "user",
}

# Unsupported features, with the values that turn them off. Clients send those unasked.
TURNED_OFF: dict[str, list[Any]] = {
    "annotations": [[]],
    "background": [False],
    "best_of": [1],
    "disable_additional_properties": [False],
    "disable_any_whitespace": [False, True],  # a grammar never leaves white space free
    "disable_fallback": [False, True],
    "early_stopping": [False],
    "echo": [False],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "include_obfuscation": [False],
    "length_penalty": [1],
    "modalities": [["text"]],
    "parallel_tool_calls": [False, True],
    "spaces_between_special_tokens": [False, True],  # we never put spaces there
    "store": [False],
    "suffix": [""],
    "tool_calls": [[]],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "top_logprobs": [0],
    "truncation": ["disabled"],
    "use_beam_search": [False],
    "verbosity": ["medium"],
}


def _check_size(name: str, value: Any) -> Any:
    if isinstance(value, dict | list) and len(value) > MAX_ENTRIES:
        is_token_ids = isinstance(value, list) and isinstance(value[0], int)
        if not is_token_ids:  # those are checked in the engine's threads
            message = f"{name[:64]} has more than {MAX_ENTRIES:,} entries"
            raise Refusal(400, message, param=name[:64])
    return value


class Fields(pydantic.BaseModel):
    """A JSON object in which null means "not given", and an unknown field is refused."""

    model_config = pydantic.ConfigDict(strict=True, extra="forbid")

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("must be a JSON object")
        if len(fields) > MAX_ENTRIES:
            raise ValueError(f"it has more than {MAX_ENTRIES:,} entries")
        if "best_of" in fields and fields["best_of"] == fields.get("n"):  # none is to be left out
            fields = fields | {"best_of": None}
        return {
            name: _check_size(name, value)
            for name, value in fields.items()
            if value is not None
            and name not in IGNORED
            and (name in cls.model_fields or value not in TURNED_OFF.get(name, ()))
        }


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Sampling(Fields):
    """The fields that go to `SamplingParams` as they are, and only if a request gives them."""

    n: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    allowed_token_ids: Any = None
    bad_words: Any = None
    min_tokens: int | None = None
    stop: Any = None
    stop_token_ids: Any = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs_start: int | None = None


class Addressed(Fields):
    """A whole body."""

    model: str | None = None


class NamedSchema(Fields):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # a schema is always enforced
    schema_: dict[str, Any] | None = pydantic.Field(None, alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def options(self) -> dict[str, Any] | None:
        """For `StructuredOutputsParams`."""
        if (self.type == "json_schema") != (self.json_schema is not None):
            message = "a format has a schema if its type is json_schema, and only then"
            raise InvalidArgumentError(message)
        if self.json_schema is not None:
            return {"json": self.json_schema.schema_ or {}}
        return {"json_object": True} if self.type == "json_object" else None


class StructuredOutputs(Fields):
    json_: Any = pydantic.Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


class Formatted(Fields):
    """What an answer must be, in OpenAI's words or in vLLM's."""

    format_field: ClassVar[str] = "response_format"

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None

    def answer(self) -> StructuredOutputsParams | None:
        with blaming(self.answer_field, {}):
            options = None if self.response_format is None else self.response_format.options()
            if self.structured_outputs is not None:
                if options is not None:
                    message = f"give structured_outputs or {self.format_field}, not both"
                    raise InvalidArgumentError(message)
                options = self.structured_outputs.model_dump(by_alias=True)
            return None if options is None else StructuredOutputsParams(**options)

    @property
    def answer_field(self) -> str:
        """The field to blame for a grammar."""
        if self.structured_outputs is not None:
            return "structured_outputs"
        is_free = self.response_format is None or self.response_format.type == "text"
        return "tools" if is_free and getattr(self, "tools", None) else self.format_field


class Conversation(Formatted):
    """What decides a conversation's prompt, beside its messages."""

    tools: list[Any] | None = None  # the engine reads them
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    include_reasoning: bool = False
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] = pydantic.Field(default_factory=dict)

    def template_options(self, reserved: set[str], parsers: ReplyOptions) -> dict[str, Any]:
        """A client may set a template's variables, but none of the `reserved` arguments."""
        for name in sorted(self.chat_template_kwargs.keys() & {*reserved, REPLY}):
            param = f"chat_template_kwargs.{name}"
            raise Refusal(400, f"{param} is not supported", param=param, code="unsupported")
        switches = {"add_generation_prompt", "continue_final_message", "reasoning_effort"}
        options = self.chat_template_kwargs | self.model_dump(include=switches, exclude_none=True)
        if self.reasoning_effort is not None:  # most templates have only this switch
            options.setdefault("enable_thinking", self.reasoning_effort != "none")
        asks_for_thinking = self.include_reasoning or self.reasoning_effort is not None
        reply = dataclasses.replace(
            parsers,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_parser=parsers.reasoning_parser or ("auto" if asks_for_thinking else None),
            answer=self.answer(),
            enforces_strict=True,
        )
        return options | {"tools": self.tools or None, REPLY: reply}


class Body(Addressed, Sampling, Formatted):
    """What the routes that generate have in common."""

    prompt_field: ClassVar[str]

    logit_bias: dict[str, float] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    priority: int = 0
    cache_salt: str | None = None
    cache_ttl: float | None = None
    return_token_ids: bool = False
    max_tokens: int | None = None
    prompt_logprobs: int | None = None

    def params(self) -> SamplingParams:
        raise NotImplementedError

    def suggest_max_tokens(self, count: int) -> None:
        """Take a checkpoint's limit, unless the request has its own."""
        if self.max_tokens is None:
            self.max_tokens = max(count, min(self.min_tokens or 0, MAX_COUNT))

    def field_names(self) -> dict[str, str]:
        """This request's name for each argument of the engine."""
        names = type(self).model_fields.keys() - {"model", "prompt"}
        return {name: name for name in names} | {"structured_outputs": self.answer_field}

    def _params(self, **options: Any) -> SamplingParams:
        options |= self.model_dump(include=set(Sampling.model_fields), exclude_none=True)
        if self.prompt_logprobs is not None:
            if self.stream:
                raise Refusal(400, "prompt_logprobs cannot be streamed", param="prompt_logprobs")
            options["prompt_logprobs"] = self.prompt_logprobs
        if self.logit_bias:
            options["logit_bias"] = {_token_id(key): bias for key, bias in self.logit_bias.items()}
        kind = RequestOutputKind.DELTA if self.stream else RequestOutputKind.FINAL_ONLY
        return SamplingParams(output_kind=kind, **options)


class CompletionBody(Body):
    prompt_field = "prompt"

    prompt: Any
    logprobs: int | None = None
    echo: bool = False

    def params(self) -> SamplingParams:
        prompt_logprobs = self.logprobs if self.echo else None
        if len({prompt_logprobs, self.prompt_logprobs} - {None}) > 1:
            message = "prompt_logprobs must equal logprobs, if echo is true"
            raise Refusal(400, message, param="prompt_logprobs")
        if self.max_tokens == 0 and self.prompt_logprobs is None:
            if not self.echo:
                message = "max_tokens must be at least 1, unless there is echo or prompt_logprobs"
                raise Refusal(400, message, param="max_tokens")
            prompt_logprobs = self.logprobs or 0  # the engine skips output only for a scored prompt
        return self._params(
            max_tokens=DEFAULT_MAX_TOKENS if self.max_tokens is None else self.max_tokens,
            logprobs=self.logprobs,
            prompt_logprobs=prompt_logprobs,
            structured_outputs=self.answer(),
        )

    def field_names(self) -> dict[str, str]:
        is_echoed = self.prompt_logprobs is None
        return super().field_names() | ({"prompt_logprobs": "logprobs"} if is_echoed else {})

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


class ChatBody(Body, Conversation):
    prompt_field = "messages"

    messages: list[Any]  # the engine reads them, as it does for `LLM.chat`
    max_completion_tokens: int | None = pydantic.Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = pydantic.Field(0, ge=0)

    def params(self) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        max_tokens = self.max_completion_tokens or self.max_tokens
        if max_tokens is not None and max_tokens < 1:  # a conversation cannot be only scored
            message = f"max_tokens must be at least 1, got {reprlib.repr(max_tokens)}"
            raise Refusal(400, message, param="max_tokens")
        return self._params(
            max_tokens=max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
        )

    def field_names(self) -> dict[str, str]:
        limit = "max_completion_tokens" if self.max_completion_tokens else "max_tokens"
        return super().field_names() | {"logprobs": "top_logprobs", "max_tokens": limit}


AnyBody = TypeVar("AnyBody", bound=Fields)


def parse(kind: type[AnyBody], data: bytes) -> AnyBody:
    try:
        fields = pydantic_core.from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise Refusal(400, f"the body is not valid JSON: {error}", code="invalid_json") from None
    try:
        return kind.model_validate(fields)
    except pydantic.ValidationError as error:
        raise _explain(error.errors(include_url=False, include_input=False)[0]) from None


def _explain(fault: pydantic_core.ErrorDetails) -> Refusal:
    param = ".".join(str(part)[:64] for part in fault["loc"]) or None
    if fault["type"] == "extra_forbidden":
        return Refusal(400, f"{param} is not supported", param=param, code="unsupported")
    reason = fault["msg"].removeprefix("Value error, ")
    code = "missing_required_parameter" if fault["type"] == "missing" else None
    if fault["type"].endswith("_type"):
        code = "invalid_type"
    return Refusal(400, f"{param or 'the body'}: {reason}", param=param, code=code)


def _token_id(key: str) -> int:
    try:
        return int(key)
    except ValueError:
        message = f"each key of logit_bias must be a token id, got {reprlib.repr(key)}"
        raise Refusal(400, message, param="logit_bias") from None
