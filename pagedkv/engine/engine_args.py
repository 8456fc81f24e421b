"""A model and its options as one value, for scripts that start an engine as vLLM's do."""

import dataclasses
from typing import Any, TypeVar

from pagedkv.engine import keywords
from pagedkv.engine.options import EngineOptions
from pagedkv.errors import InvalidArgumentError

Engine = TypeVar("Engine", bound="FromEngineArgs")


@dataclasses.dataclass(init=False)
class EngineArgs(EngineOptions):
    """The arguments of `LLM`, as attributes. They are checked now, and again when used."""

    model: Any

    def __init__(self, model: Any, **options: Any) -> None:
        vars(self).update(options | vars(EngineOptions.parse(options)), model=model)


class AsyncEngineArgs(EngineArgs):
    """The same, under the name that vLLM has for an `AsyncLLMEngine`'s."""


class FromEngineArgs:
    """A base for classes that take `(model, **options)`."""

    @classmethod
    def from_engine_args(cls: type[Engine], engine_args: EngineArgs, **unsupported: Any) -> Engine:
        """Start with the model and the options in `engine_args`."""
        keywords.take_known("keyword", unsupported, (), keywords.FROM_ENGINE_ARGS)
        if not isinstance(engine_args, EngineArgs):
            raise InvalidArgumentError(
                f"engine_args must be an EngineArgs, not {type(engine_args).__name__}"
            )
        return cls(**vars(engine_args))
