"""A paged KV cache, Triton attention kernels and a continuous-batching engine."""

import importlib
from typing import TYPE_CHECKING, Any

from pagedkv.errors import ConstraintError, GrammarError, PagedKVError, QueueFullError

if TYPE_CHECKING:
    from pagedkv.attention.sampled import SampledAttention
    from pagedkv.cache import KVEvent, KVStore, Pin
    from pagedkv.engine.async_engine import AsyncLLMEngine
    from pagedkv.engine.engine_args import AsyncEngineArgs, EngineArgs
    from pagedkv.engine.llm import LLM
    from pagedkv.engine.llm_engine import LLMEngine
    from pagedkv.engine.outputs import CompletionOutput, RequestOutput
    from pagedkv.engine.sampling import RequestOutputKind, SamplingParams
    from pagedkv.engine.speculation import DraftBatch, Proposer
    from pagedkv.engine.structured import StructuredOutputsParams
    from pagedkv.inputs import TextPrompt, TokensPrompt

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLMEngine",
    "CompletionOutput",
    "ConstraintError",
    "DraftBatch",
    "EngineArgs",
    "GrammarError",
    "KVEvent",
    "KVStore",
    "LLMEngine",
    "PagedKVError",
    "Pin",
    "Proposer",
    "QueueFullError",
    "RequestOutput",
    "RequestOutputKind",
    "SampledAttention",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]

# Imported on first use, so that the cache and the scheduler load without torch.
_MODULES = {
    "LLM": "pagedkv.engine.llm",
    "AsyncEngineArgs": "pagedkv.engine.engine_args",
    "AsyncLLMEngine": "pagedkv.engine.async_engine",
    "CompletionOutput": "pagedkv.engine.outputs",
    "DraftBatch": "pagedkv.engine.speculation",
    "EngineArgs": "pagedkv.engine.engine_args",
    "KVEvent": "pagedkv.cache",
    "KVStore": "pagedkv.cache",
    "LLMEngine": "pagedkv.engine.llm_engine",
    "Pin": "pagedkv.cache",
    "Proposer": "pagedkv.engine.speculation",
    "RequestOutput": "pagedkv.engine.outputs",
    "RequestOutputKind": "pagedkv.engine.sampling",
    "SampledAttention": "pagedkv.attention.sampled",
    "SamplingParams": "pagedkv.engine.sampling",
    "StructuredOutputsParams": "pagedkv.engine.structured",
    "TextPrompt": "pagedkv.inputs",
    "TokensPrompt": "pagedkv.inputs",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
