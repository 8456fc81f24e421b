"""The option `speculative_config`, and its checks."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from pagedkv.attention.tiles.rules import SHORT_QUERIES
from pagedkv.cache.checks import as_integer
from pagedkv.engine import keywords, named
from pagedkv.engine.options import EngineOptions
from pagedkv.errors import InvalidArgumentError

MAX_DRAFTS = SHORT_QUERIES - 1  # a longer row would leave the split-KV kernel
MAX_MATCH = 64
DEFAULT_MATCH = 16

_COMMON_KEYS = ("method", "num_speculative_tokens", "adaptive")
_KEYS = {
    "ngram": ("prompt_lookup_min", "prompt_lookup_max"),
    "draft_model": ("model", "revision", "quantization"),
    "custom": ("proposer",),
}
_HARMLESS: keywords.Harmless = {"draft_tensor_parallel_size": (1,), "model": ("ngram",)}


class SpeculativeConfig(NamedTuple):
    """docs/speculation.md describes each key."""

    method: str
    max_drafts: int
    is_adaptive: bool
    min_match: int
    max_match: int
    model: Any
    revision: str | None
    quantization: str | None
    proposer: Any


def read_config(options: EngineOptions) -> SpeculativeConfig:
    """Check all that can be checked before a model is loaded."""
    try:
        if options.sampled_attention is not None:
            raise InvalidArgumentError(
                "it cannot be combined with sampled_attention, since drafts are verified exactly"
            )
        return _read(options.speculative_config)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"speculative_config: {error}") from error.__cause__


def _read(given: Any) -> SpeculativeConfig:
    if isinstance(given, str):
        try:
            given = json.loads(given)
        except (ValueError, RecursionError) as error:
            raise InvalidArgumentError(f"the text is not JSON: {error}") from None
    if not isinstance(given, Mapping):
        raise InvalidArgumentError(f"it must be a dict, not {type(given).__name__}")
    given = {key: value for key, value in given.items() if value is not None}
    method = _method(given)
    given = keywords.take_known(f"{method} key", given, _COMMON_KEYS + _KEYS[method], _HARMLESS)
    if method != "ngram" and _KEYS[method][0] not in given:
        raise InvalidArgumentError(f"the method {method!r} needs a {_KEYS[method][0]!r}")
    if not isinstance(is_adaptive := given.get("adaptive", True), bool):
        raise InvalidArgumentError(f"adaptive must be a bool, not {is_adaptive!r}")

    def integer(name: str, default: int, low: int, high: int | None) -> int:
        return as_integer(name, given.get(name, default), low=low, high=high)

    min_match = integer("prompt_lookup_min", 1, 1, MAX_MATCH)
    return SpeculativeConfig(
        method=method,
        max_drafts=min(MAX_DRAFTS, integer("num_speculative_tokens", MAX_DRAFTS, 1, None)),
        is_adaptive=is_adaptive,
        min_match=min_match,
        max_match=integer("prompt_lookup_max", max(min_match, DEFAULT_MATCH), min_match, MAX_MATCH),
        model=given.get("model"),
        revision=given.get("revision"),
        quantization=given.get("quantization"),
        proposer=_proposer(given["proposer"]) if method == "custom" else None,
    )


def _method(given: Mapping[str, Any]) -> str:
    if "method" not in given:
        if "proposer" in given:
            return "custom"
        if "model" not in given:
            raise InvalidArgumentError("give {'method': 'ngram'}, a 'model' or a 'proposer'")
        return "ngram" if given["model"] == "ngram" else "draft_model"
    method = "ngram" if given["method"] == "ngram_gpu" else given["method"]  # vLLM has both
    if method not in tuple(_KEYS):
        raise InvalidArgumentError(f"method must be one of {tuple(_KEYS)}, not {method!r}")
    return method


def _proposer(proposer: Any) -> Any:
    proposer = named.resolve(proposer)
    if isinstance(proposer, type) or not callable(getattr(proposer, "propose", None)):
        raise InvalidArgumentError(
            "proposer must be an object with a method propose(batch, hidden)"
        )
    return proposer
