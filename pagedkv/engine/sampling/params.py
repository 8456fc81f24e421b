"""What a request asks of the sampler, under vLLM's names and defaults."""

import dataclasses
import enum
import functools
import math
import reprlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

from pagedkv.engine import keywords
from pagedkv.engine.checks import is_integer, is_number
from pagedkv.engine.structured import Constraint, StructuredOutputsParams
from pagedkv.errors import InvalidArgumentError

MAX_N = 4096
MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKEN_IDS = 1024
MAX_LOGIT_BIASES = 1023
MAX_COUNT = 2**30  # so that a position fits the device's 32-bit integers
GREEDY_BELOW = 1e-5


class RequestOutputKind(enum.Enum):
    """What each `RequestOutput` of a request holds."""

    CUMULATIVE = 0  # everything so far
    DELTA = 1  # what is new since the last one
    FINAL_ONLY = 2  # everything, once, at the end


class _Default:
    """Marks a value that the caller did not give. It survives copying and `dataclasses.replace`."""


class _DefaultInt(_Default, int): ...


class _DefaultFloat(_Default, float): ...


Params = TypeVar("Params")


def _taking_vllms_keywords(cls: type[Params]) -> type[Params]:
    init = cls.__init__

    @functools.wraps(init)
    def checked_init(self: Any, *args: Any, **options: Any) -> None:
        if args:
            raise InvalidArgumentError("SamplingParams takes its options by name only")
        harmless = {**keywords.SAMPLING, "best_of": (_integer("n", options.get("n", 1), 1, MAX_N),)}
        known = self.__dataclass_fields__
        init(self, **keywords.take_known("sampling option", options, known, harmless))

    cls.__init__ = checked_init  # type: ignore[method-assign]
    return cls


@_taking_vllms_keywords
@dataclasses.dataclass(kw_only=True, slots=True)
class SamplingParams:
    """How to choose a request's tokens, when to stop, and what to return.

    docs/requests.md describes each option. An engine copies the object when it takes a request,
    so changing it afterwards affects only later requests.
    """

    n: int = 1
    temperature: float = _DefaultFloat(1)
    top_k: int = _DefaultInt(0)
    top_p: float = _DefaultFloat(1)
    min_p: float = _DefaultFloat(0)
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = _DefaultFloat(1)
    logit_bias: Mapping[int, float] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    constraint: Constraint | None = None
    max_tokens: int | None = _DefaultInt(16)
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    prompt_logprobs_start: int = 0
    detokenize: bool = True
    skip_special_tokens: bool = True
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    def __post_init__(self) -> None:
        self._check_distribution()
        self._check_constraints()
        self._check_stopping()
        self._check_results()

    def clone(self) -> "SamplingParams":
        """An independent copy, checked anew."""
        return dataclasses.replace(self)

    def _check_distribution(self) -> None:
        self.temperature = _number("temperature", self.temperature, 0, 1e6)
        self.top_k = _integer("top_k", self.top_k, -1, MAX_COUNT)
        self.top_p = _number("top_p", self.top_p, 0, 1)
        if self.top_p == 0:
            _refuse("top_p", "above 0", self.top_p)
        self.min_p = _number("min_p", self.min_p, 0, 1)
        if self.seed is not None:
            seed = _integer("seed", self.seed, -(2**63), 2**64 - 1)
            self.seed = None if seed == -1 else seed
        self.presence_penalty = _number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = _number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = _number("repetition_penalty", self.repetition_penalty, 1e-6, 1e6)
        if self.logit_bias is not None:
            self.logit_bias = _logit_bias(self.logit_bias)

    def _check_constraints(self) -> None:
        """The engine checks the rest, since that depends on the model."""
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            _refuse("structured_outputs", "a StructuredOutputsParams", self.structured_outputs)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = _list("allowed_token_ids", self.allowed_token_ids, MAX_COUNT)
        if self.bad_words is not None:
            self.bad_words = _list("bad_words", self.bad_words, MAX_COUNT)

    def _check_stopping(self) -> None:
        if self.max_tokens is not None:
            self.max_tokens = _integer("max_tokens", self.max_tokens, 0, MAX_COUNT)
        self.min_tokens = _integer("min_tokens", self.min_tokens, 0, MAX_COUNT)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            _refuse("min_tokens", f"at most max_tokens ({self.max_tokens})", self.min_tokens)
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        self.stop = _list("stop", stop, MAX_STOP_STRINGS)
        for text in self.stop:
            if not isinstance(text, str) or not 0 < len(text) <= MAX_STOP_LENGTH:
                _refuse("each of stop", f"a string of 1 to {MAX_STOP_LENGTH} characters", text)
        self.stop_token_ids = [
            _integer("each of stop_token_ids", token_id, 0, MAX_COUNT)
            for token_id in _list("stop_token_ids", self.stop_token_ids, MAX_STOP_TOKEN_IDS)
        ]
        _flag("ignore_eos", self.ignore_eos)
        _flag("include_stop_str_in_output", self.include_stop_str_in_output)

    def _check_results(self) -> None:
        self.n = _integer("n", self.n, 1, MAX_N)
        if self.logprobs is not None:
            self.logprobs = _integer("logprobs", self.logprobs, -1, MAX_COUNT)
        if self.prompt_logprobs is not None:
            self.prompt_logprobs = _integer("prompt_logprobs", self.prompt_logprobs, -1, MAX_COUNT)
        start = _integer("prompt_logprobs_start", self.prompt_logprobs_start, 0, MAX_COUNT)
        if start and self.prompt_logprobs is None:
            raise InvalidArgumentError("prompt_logprobs_start needs prompt_logprobs")
        self.prompt_logprobs_start = start
        _flag("detokenize", self.detokenize)
        _flag("skip_special_tokens", self.skip_special_tokens)
        if self.stop and not self.detokenize:
            raise InvalidArgumentError("stop strings need detokenize=True")
        if not isinstance(self.output_kind, RequestOutputKind):
            _refuse("output_kind", "a RequestOutputKind", self.output_kind)


def is_default(value: object) -> bool:
    """Whether an option was left out, as against given a value that equals its default."""
    return isinstance(value, _Default)


def own_copy(params: object) -> SamplingParams:
    if not isinstance(params, SamplingParams):
        _refuse("sampling_params", "a SamplingParams", params)
    return params.clone()


def checked_params(
    params: object,
    *,
    vocab_size: int,
    max_logprobs: int,
    defaults: Mapping[str, Any] | None = None,
) -> SamplingParams:
    """An engine's own copy of `params`, once it is known to suit the model.

    `defaults` replace the values that the caller did not give.
    """
    params = own_copy(params)
    for name, value in (defaults or {}).items():
        if is_default(getattr(params, name)):
            setattr(params, name, max(value, params.min_tokens) if name == "max_tokens" else value)
    for name in ("stop_token_ids", "logit_bias"):
        largest = max(getattr(params, name) or (), default=0)
        if largest >= vocab_size:
            _refuse(f"each token id in {name}", f"below the vocabulary size {vocab_size}", largest)
    for name in ("logprobs", "prompt_logprobs"):
        if (asked := getattr(params, name)) is None:
            continue
        count = count_logprobs(asked, vocab_size)
        if max_logprobs != -1 and max(asked, count) > max_logprobs:
            note = " (-1 is the whole vocabulary)" if asked == -1 else ""
            _refuse(name + note, f"at most max_logprobs ({max_logprobs})", max(asked, count))
        setattr(params, name, count)
    return params


def only_scores(params: SamplingParams) -> bool:
    """Whether no token is wanted. To score a prompt, vLLM's scripts ask for `max_tokens=1`."""
    needs_no_token = params.max_tokens == 1 and params.min_tokens == 0
    return params.max_tokens == 0 or (needs_no_token and params.prompt_logprobs is not None)


def first_scored(params: SamplingParams) -> int | None:
    """The first position of the prompt that gets a logprob. Nothing predicts position 0."""
    return None if params.prompt_logprobs is None else max(1, params.prompt_logprobs_start)


def count_logprobs(asked: int, vocab_size: int) -> int:
    """How many tokens a value of `logprobs` or `max_logprobs` stands for."""
    return vocab_size if asked == -1 else min(asked, vocab_size)


def ending_token_ids(params: SamplingParams, eos_token_ids: Collection[int]) -> frozenset[int]:
    """The tokens that end a completion."""
    return frozenset(params.stop_token_ids or ()).union(() if params.ignore_eos else eos_token_ids)


def _refuse(name: str, expected: str, value: object) -> NoReturn:
    huge = isinstance(value, int) and value.bit_length() > 128  # Python may refuse to print it
    shown = "a huge integer" if huge else reprlib.repr(value)
    raise InvalidArgumentError(f"{name} must be {expected}, got {shown}")


def _integer(name: str, value: Any, low: int, high: int) -> int:
    if not (is_integer(value) and low <= value <= high):
        _refuse(name, f"an integer from {low} to {high}", value)
    return value if isinstance(value, _DefaultInt) else int(value)


def _number(name: str, value: Any, low: float, high: float) -> float:
    if not (is_number(value) and low <= value <= high):  # NaN fails the comparison
        _refuse(name, f"a number from {low:g} to {high:g}", value)
    return value if isinstance(value, _DefaultFloat) else float(value)


def _flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        _refuse(name, "True or False", value)


def _list(name: str, values: Iterable[Any] | None, limit: int) -> list[Any]:
    if values is None:
        return []
    is_scalar = isinstance(values, str | bytes) or getattr(values, "ndim", None) == 0
    if is_scalar or not isinstance(values, Collection) or isinstance(values, Mapping):
        _refuse(name, "a list", values)
    if len(values) > limit:
        raise InvalidArgumentError(f"{name} may have at most {limit} entries, got {len(values)}")
    return list(values)


def _logit_bias(biases: object) -> dict[int, float]:
    if not isinstance(biases, Mapping):
        _refuse("logit_bias", "a dict from token ids to numbers", biases)
    return {
        _integer("each key of logit_bias", token_id, 0, MAX_COUNT): (
            -math.inf
            if bias == -math.inf
            else _number("each value of logit_bias", bias, -1e30, 1e30)
        )
        for token_id, bias in _list("logit_bias", biases.items(), MAX_LOGIT_BIASES)
    }
