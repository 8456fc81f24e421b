"""Ask for a reply that may think and call tools, and take the model's text apart again."""

import dataclasses
import math
import reprlib
from typing import Any

from pagedkv.engine.chat import formats, history
from pagedkv.engine.chat.dialect import Dialect
from pagedkv.engine.chat.formats import CALL_FORMATS, MISTRAL_TAGS, THINK_TAGS
from pagedkv.engine.chat.grammar import ReplyGrammar
from pagedkv.engine.chat.messages import Message
from pagedkv.engine.chat.pieces import Piece, Writer, fields_of
from pagedkv.engine.chat.source import Source, Waiting
from pagedkv.engine.chat.tools import names_one, read_choice, read_tools
from pagedkv.engine.sampling import SamplingParams
from pagedkv.engine.structured import StructuredOutputsParams
from pagedkv.errors import InvalidArgumentError

REPLY = "pagedkv.reply"  # a key that no template's variable can have
PROMPTED = "prompted"  # we describe the tools ourselves, and ask for Hermes' format
TOOL_CALL_PARSERS = ("auto", *CALL_FORMATS, PROMPTED)
_TAGS = {"qwen3": THINK_TAGS, "deepseek_r1": THINK_TAGS, "mistral": MISTRAL_TAGS}
_HARMONY = "openai_gptoss"
REASONING_PARSERS = ("auto", *_TAGS, _HARMONY)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReplyOptions:
    """A reply is taken apart if there are tools, an `answer` or a `reasoning_parser`."""

    tool_choice: Any = None
    parallel_tool_calls: bool = True
    tool_call_parser: str = "auto"
    reasoning_parser: str | None = None
    answer: StructuredOutputsParams | None = None  # what the content must be, if there is no call
    enforces_strict: bool = False  # a tool's `strict` puts the reply under a grammar

    def __post_init__(self) -> None:
        if self.answer is not None and self.answer.frame is not None:
            raise InvalidArgumentError("structured_outputs: a parsed reply has a frame of its own")
        if not isinstance(self.parallel_tool_calls, bool):
            raise InvalidArgumentError("parallel_tool_calls must be True or False")
        for name, value, known in [
            ("tool_call_parser", self.tool_call_parser, TOOL_CALL_PARSERS),
            ("reasoning_parser", self.reasoning_parser, (*REASONING_PARSERS, None)),
        ]:
            if value not in known:
                names = ", ".join(filter(None, known))
                message = f"{name} must be one of {names}, got {reprlib.repr(value)}"
                raise InvalidArgumentError(message)


class ReplyFormat:
    """How the model is asked for one reply, and how it will write it."""

    def __init__(self, dialect: Dialect, options: ReplyOptions, tools: Any) -> None:
        offered = read_tools(tools)
        allowed, self.must_call = read_choice(options.tool_choice, offered)
        self.dialect = dialect
        self.tools = {tool.name: tool for tool in allowed}
        may_be_many = options.parallel_tool_calls and not names_one(options.tool_choice)
        if may_be_many and self.must_call and not dialect.shows_tools:
            may_be_many = False  # a model that never learnt tools repeats its call without end
        self.max_calls = math.inf if may_be_many else 1
        self.is_parsed = bool(offered or options.answer or options.reasoning_parser)
        self.tags = _TAGS.get(options.reasoning_parser or "", dialect.thinking_tags)
        self.call_format: str | None = None  # a key of CALL_FORMATS
        self.is_thinking = False  # the prompt has begun the thinking
        self.is_answering = False  # the prompt has ended the thinking, or begun the answer
        self._is_prompted = self._uses_transformers = False
        self._prompt = ""
        self._answer = options.answer
        is_strict = options.enforces_strict and any(tool.is_strict for tool in allowed)
        self._constrains_calls = bool(allowed and (self.must_call or is_strict or options.answer))
        if self.is_parsed:
            self._choose_format(options)

    def suit(
        self, messages: list[Message], options: dict[str, Any]
    ) -> tuple[list[Message], dict[str, Any]]:
        """The messages and the template's options, in a form of which it leaves nothing out."""
        dialect, tools = self.dialect, list(self.tools.values())
        options = {name: value for name, value in options.items() if name != "tools"}
        if self.is_parsed:
            is_harmony = self.call_format == "openai"
            field = dialect.thinking_field
            messages = history.with_thinking_in(field, messages, is_harmony=is_harmony)
            messages = history.with_names_first(messages)
        if any("tool_calls" in message for message in messages):
            if self._is_prompted or not dialect.writes_calls:
                messages = history.with_calls_as_text(messages)
            if not dialect.takes_parallel_calls:
                messages = history.with_one_call_a_turn(messages)
            if messages[-1]["role"] == "tool" and dialect.drops_system_after_results:
                messages = history.with_system_as_users(messages)
            if not dialect.takes_any_id:
                messages = history.with_short_ids(messages)
        if self._is_prompted:
            takes_system = dialect.takes_system
            messages = history.with_tools_described(messages, tools, takes_system=takes_system)
        elif tools:
            options["tools"] = [{"type": "function", "function": tool.function} for tool in tools]
        return messages, options

    def follow(self, prompt: str, continued: Message | None) -> None:
        """Note where the prompt leaves off. Only its end counts, since users write the rest."""
        self._prompt = prompt
        self.is_answering = continued is not None
        if self.tags is not None:
            start, end = self.tags
            begun = (continued["content"] or "").lstrip() if continued else ""
            is_open = begun.startswith(start) and end not in begun
            self.is_thinking = is_open or prompt.rstrip().endswith(start)
            self.is_answering |= prompt.rstrip().endswith(end)
            self.is_answering &= not self.is_thinking
        if self._uses_transformers:
            self.parser()  # a faulty response_template is refused before any work

    def sampling_params(self, params: SamplingParams) -> SamplingParams:
        """Those under which the format's markers reach the text, and its grammar holds."""
        if not self.is_parsed:
            return params
        if not params.detokenize:
            raise InvalidArgumentError("detokenize must be True for a reply that is parsed")
        params, dialect = params.clone(), self.dialect
        markers = CALL_FORMATS[self.call_format].markers if self.call_format else ()
        if self._uses_transformers or dialect.special_tokens & {*markers, *(self.tags or ())}:
            params.skip_special_tokens = False
        ending = dialect.added_ids.get(formats.CALL)  # some checkpoints do not list it as an EOS
        if self.call_format == "openai" and ending is not None and not params.ignore_eos:
            params.stop_token_ids = [*(params.stop_token_ids or ()), ending]
        params.structured_outputs = self.structured_outputs()
        return params

    def structured_outputs(self) -> StructuredOutputsParams | None:
        """The grammar of the whole reply, if it needs one. Its thinking is free."""
        if self._answer is None and not self._constrains_calls:
            return None
        if self._constrains_calls and self.is_answering and self.call_format == "openai":
            raise InvalidArgumentError("tool_choice: a continued message cannot hold a call")
        grammar, options = ReplyGrammar(self.dialect, self.call_format), []
        thinking = (
            "" if self.is_answering else grammar.thinking(self.tags, has_begun=self.is_thinking)
        )
        is_free = self._answer is None and not self.must_call
        if self.tools:
            tools, may_be_many = list(self.tools.values()), self.max_calls > 1
            options.append(grammar.calls(tools, may_be_many=may_be_many, may_follow_text=is_free))
        if not self.must_call:
            options.append(grammar.answer(is_free=is_free, has_begun=self.is_answering))
        return grammar.whole(thinking, options, None if self.must_call else self._answer)

    def parser(self) -> "ReplyParser":
        """For one completion."""
        source, out = Source(), Writer(self.max_calls)
        if not self._uses_transformers:
            return ReplyParser(source, out, self._read(source, out))
        from pagedkv.engine.chat.response_template import TemplateReader  # loads transformers

        reader = TemplateReader(self.dialect.response_template, self._prompt, self.tools, out)
        return ReplyParser(source, out, reader.read(source))

    def parse(self, text: str, finish_reason: str | None) -> tuple[Message, str | None]:
        """A whole completion as a message in OpenAI's format, with its finish reason there."""
        parser = self.parser()
        fields = fields_of(parser.add(text, finish_reason or "abort"))
        empty = None if "tool_calls" in fields else ""
        return {"role": "assistant", "content": empty} | fields, parser.finish_reason

    def _choose_format(self, options: ReplyOptions) -> None:
        dialect, name = self.dialect, options.tool_call_parser
        if options.reasoning_parser == _HARMONY:
            name = "openai"
        is_chosen = name != "auto" or options.reasoning_parser not in (None, "auto")
        self.call_format = dialect.call_format if name in ("auto", PROMPTED) else name
        if self.tools and name in ("auto", "hermes", PROMPTED):
            self._is_prompted = name == PROMPTED or not dialect.shows_tools
        # A grammar needs a format that we know, and one in which arguments are JSON.
        self._is_prompted |= self._constrains_calls and self.call_format is None
        if self._is_prompted or (self._constrains_calls and self.call_format == "qwen3_xml"):
            self.call_format = "hermes"
        elif dialect.response_template is not None and not (is_chosen or self._constrains_calls):
            self._uses_transformers = True
        elif self.tools and self.call_format is None:
            raise InvalidArgumentError(
                "tools: the chat template has calls in a format that cannot be read. "
                f"The tool_call_parser {PROMPTED!r} asks the model for one that can"
            )
        if self.call_format == "openai":
            self.tags = None
        elif not self.tools:
            self.call_format = None

    def _read(self, source: Source, out: Writer) -> Waiting[None]:
        read = CALL_FORMATS[self.call_format].read if self.call_format else formats.read_text
        if self.call_format == "openai" and self.is_answering:
            yield from source.until((formats.END, formats.RETURN), out.content)
        elif self.tags is not None and not self.is_answering:
            yield from formats.read_thinking(source, out, self.tags, has_begun=self.is_thinking)
        yield from read(source, out, self.tools)


class ReplyParser:
    """Takes one completion apart as it comes. How its text is cut changes nothing."""

    def __init__(self, source: Source, out: Writer, reading: Waiting[None]) -> None:
        self._source, self._out, self._reading = source, out, reading
        self.finish_reason: str | None = None

    @property
    def num_calls(self) -> int:
        return self._out.num_calls

    def add(self, text: str, finish_reason: str | None = None) -> list[Piece]:
        """The pieces that are now certain. A call comes whole, once it is known to parse."""
        self._source.add(text)
        if finish_reason is None:
            next(self._reading, None)
            return self._out.take()
        self._source.has_ended, self._source.is_cut_short = True, finish_reason != "stop"
        next(self._reading, None)
        self._out.finish()
        has_called = finish_reason == "stop" and self._out.num_calls
        self.finish_reason = "tool_calls" if has_called else finish_reason
        return self._out.take()
