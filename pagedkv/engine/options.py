"""The options that `LLM` and `LLMEngine` take, and their checks."""

import dataclasses
import os
from typing import Any

import torch

from pagedkv.attention.sampled import SampledAttention
from pagedkv.cache.checks import as_share
from pagedkv.engine import keywords
from pagedkv.engine.checks import is_integer, is_number
from pagedkv.errors import InvalidArgumentError

KV_CACHE_DTYPES = ("auto", "fp8", "fp8_e4m3")
GENERATION_CONFIGS = (None, "auto", "vllm")
LOAD_FORMATS = ("auto", "safetensors", "dummy")
MODEL_IMPLS = ("auto", "native", "transformers", "vllm")  # vLLM's name for native is "vllm"
LOGPROBS_MODES = ("raw_logprobs", "processed_logprobs")

MAX_GIB = 2**30

_CHOICES: keywords.Harmless = {
    "kv_cache_dtype": KV_CACHE_DTYPES,
    "load_format": LOAD_FORMATS,
    "generation_config": GENERATION_CONFIGS,
    "logprobs_mode": LOGPROBS_MODES,
    "model_impl": MODEL_IMPLS,
    "quantization": (None, "fp8"),
}
_ALIASES = {"num_gpu_blocks_override": "num_blocks"}
_INTEGER_RANGES = {
    "tensor_parallel_size": (1, 256),
    "block_size": (1, 2**16),
    "num_blocks": (1, 2**31 - 1),
    "kv_cache_memory_bytes": (1, 2**63 - 1),
    "max_model_len": (2, 2**31 - 1),
    "max_num_seqs": (1, 4096),
    "max_num_batched_tokens": (1, 2**20),
    "max_logprobs": (-1, 2**31 - 1),
    "seed": (0, 2**63 - 1),
}


@dataclasses.dataclass(kw_only=True)
class EngineOptions:
    """docs/engine.md describes each option. `None` leaves the choice to the engine."""

    tokenizer: Any = None
    revision: str | None = None
    device: str | torch.device | None = None
    dtype: str | torch.dtype = "auto"
    load_format: str = "auto"
    model_impl: str = "auto"
    trust_remote_code: bool = False
    quantization: str | None = None
    tensor_parallel_size: int = 1
    distributed_timeout_seconds: float | None = None
    block_size: int | None = None
    num_blocks: int | None = None
    kv_cache_memory_bytes: int | None = None
    gpu_memory_utilization: float = 0.9
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    enable_prefix_caching: bool = True
    kv_cache_dtype: str = "auto"
    calculate_kv_scales: bool = False
    attention_backend: str | None = None
    share_prefixes: bool = True
    sampled_attention: SampledAttention | None = None
    enforce_eager: bool = False
    async_scheduling: bool | None = None
    max_logprobs: int = 20
    logprobs_mode: str = "raw_logprobs"
    deterministic: bool = False
    seed: int = 0
    use_tqdm_on_load: bool = True
    generation_config: str | None = None
    chat_template: str | os.PathLike[str] | None = None
    allow_special_tokens_in_messages: bool = False
    max_pinned_share: float = 0.5
    kv_offloading_size: float | None = None
    kv_store: Any = None
    kv_store_size: float | None = None
    admission_policy: Any = None
    eviction_policy: Any = None
    speculative_config: Any = None

    @classmethod
    def parse(cls, given: dict[str, Any]) -> "EngineOptions":
        """Check a caller's keyword arguments, in which `None` always means the default."""
        # A choice that we lack is refused in the same error as an option that we lack.
        lacked = [name for name, ours in _CHOICES.items() if given.get(name) not in (None, *ours)]
        known = [field.name for field in dataclasses.fields(cls) if field.name not in lacked]
        given = keywords.take_known("engine option", given, [*known, *_ALIASES], _harmless(given))
        if is_integer(given.get("max_model_len")) and given["max_model_len"] == -1:
            del given["max_model_len"]  # vLLM's "as long as fits"
        for alias, name in _ALIASES.items():
            if (value := given.pop(alias, None)) is not None:
                if given.get(name) not in (None, value):
                    raise InvalidArgumentError(f"give {name} or {alias}, not both")
                given[name] = value
        return cls(**{name: value for name, value in given.items() if value is not None})

    def __post_init__(self) -> None:
        for name, (low, high) in _INTEGER_RANGES.items():
            value = getattr(self, name)
            if value is None:
                continue
            if not is_integer(value) or not low <= value <= high:
                raise InvalidArgumentError(
                    f"{name} must be an integer from {low:,} to {high:,}, not {value!r}"
                )
            setattr(self, name, int(value))
        for name in (
            "trust_remote_code",
            "calculate_kv_scales",
            "enable_prefix_caching",
            "share_prefixes",
            "enforce_eager",
            "async_scheduling",
            "deterministic",
            "allow_special_tokens_in_messages",
        ):
            if not isinstance(getattr(self, name), bool | None):
                raise InvalidArgumentError(f"{name} must be a bool, not {getattr(self, name)!r}")
        share = self.gpu_memory_utilization
        if not is_number(share) or not 0 < share <= 1:
            raise InvalidArgumentError(
                f"gpu_memory_utilization must be above 0 and at most 1, not {share!r}"
            )
        if self.num_blocks is not None and self.kv_cache_memory_bytes is not None:
            raise InvalidArgumentError("give num_blocks or kv_cache_memory_bytes, not both")
        if self.kv_cache_dtype not in KV_CACHE_DTYPES:
            raise InvalidArgumentError(
                f"kv_cache_dtype must be one of {KV_CACHE_DTYPES}, not {self.kv_cache_dtype!r}"
            )
        if self.generation_config not in GENERATION_CONFIGS:
            raise InvalidArgumentError(
                f"generation_config must be one of {GENERATION_CONFIGS}, "
                f"not {self.generation_config!r}"
            )
        if not isinstance(self.sampled_attention, SampledAttention | None):
            raise InvalidArgumentError(
                f"sampled_attention must be a SampledAttention, not {self.sampled_attention!r}"
            )
        if self.deterministic and self.sampled_attention is not None:
            raise InvalidArgumentError(
                "deterministic=True is not possible with sampled_attention, which estimates in "
                "decode what prefill computes exactly"
            )
        as_share("max_pinned_share", self.max_pinned_share)
        self._check_tiers()

    def _check_tiers(self) -> None:
        for name in "kv_offloading_size", "kv_store_size":
            size = getattr(self, name)
            if size is not None and not (is_number(size) and 0 <= size <= MAX_GIB):
                raise InvalidArgumentError(
                    f"{name} must be a number of GiB from 0 to {MAX_GIB:,}, not {size!r}"
                )
        if self.kv_store_size is not None and not isinstance(self.kv_store, str | os.PathLike):
            raise InvalidArgumentError("kv_store_size needs a kv_store that is a folder")
        if self.has_tiers and not self.enable_prefix_caching:
            name = "kv_offloading_size" if self.kv_offloading_size else "kv_store"
            raise InvalidArgumentError(f"{name} needs enable_prefix_caching=True")

    @property
    def has_tiers(self) -> bool:
        return bool(self.kv_offloading_size) or self.kv_store is not None

    def kv_dtype(self, model_dtype: torch.dtype) -> torch.dtype:
        return model_dtype if self.kv_cache_dtype == "auto" else torch.float8_e4m3fn


def _harmless(given: dict[str, Any]) -> keywords.Harmless:
    """vLLM's options and values that ask for what we do anyway, beside the others in `given`."""
    revision = given.get("revision") if given.get("tokenizer") is None else None
    dtype = str(given.get("dtype")).removeprefix("torch.")
    own_dtype = [dtype] if dtype in ("float16", "bfloat16", "float32") else []
    return {
        **keywords.ENGINE,
        **_CHOICES,
        "kv_cache_dtype": (*KV_CACHE_DTYPES, *own_dtype),
        "load_format": (*LOAD_FORMATS, "hf"),
        "tokenizer_revision": (revision or "main",),
    }


def resolve_device(name: str | torch.device | None) -> torch.device:
    """The named device with its index filled in; by default the current GPU, else the CPU."""
    if name is None or name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InvalidArgumentError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {name!r}")
    if device.type == "cpu":
        return torch.device("cpu")
    num_gpus = torch.cuda.device_count()
    if (device.index or 0) >= num_gpus:
        raise InvalidArgumentError(f"device is {str(name)!r}, but torch sees {num_gpus} GPUs")
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch.device("cuda", index)
