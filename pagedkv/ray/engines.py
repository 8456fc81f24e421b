"""What a batch job and a deployment share: checking an engine's options, and starting one."""

import secrets
from collections.abc import Mapping
from typing import Any

from pagedkv.engine.async_engine import AsyncLLMEngine
from pagedkv.engine.checks import is_integer, kind_of
from pagedkv.engine.options import EngineOptions
from pagedkv.errors import InvalidArgumentError


def check_count(name: str, count: object, least: int = 1) -> None:
    if not is_integer(count) or count < least:  # type: ignore[operator]
        raise InvalidArgumentError(f"{name} must be an integer of at least {least}, not {count!r}")


def check_options(options: dict[str, Any]) -> None:
    """Refuse in the caller's process what each engine would refuse in its own."""
    EngineOptions.parse(options)
    if options.get("seed") is not None:
        raise InvalidArgumentError(
            "seed would make all engines draw the same samples: give it in the sampling parameters"
        )
    if str(options.get("device")) not in ("None", "auto", "cpu", "cuda"):
        raise InvalidArgumentError(
            f"device must be 'cpu' or 'cuda', since Ray chooses the GPU, not {options['device']!r}"
        )


def actor_options(options: dict[str, Any], given: Mapping[str, Any] | None) -> dict[str, Any]:
    """What Ray sets aside for one engine. As an engine does, it takes a GPU if there is any."""
    import ray

    if not isinstance(given, Mapping | None):
        raise InvalidArgumentError(f"ray_actor_options must be a dict, not {kind_of(given)}")
    # A core each could leave none for the tasks that feed the engines, which would wait for ever.
    chosen = {"num_cpus": 0, **(given or {})}
    if "num_gpus" not in chosen:
        device = str(options.get("device") or "auto")
        if device == "auto" and not ray.is_initialized():
            ray.init()
        has_gpu = "GPU" in ray.cluster_resources() if device == "auto" else device == "cuda"
        chosen["num_gpus"] = (options.get("tensor_parallel_size") or 1) if has_gpu else 0
    return chosen


def start_engine(model: Any, options: dict[str, Any]) -> AsyncLLMEngine:
    # With the default seed, replicas and restarts would all draw the same samples.
    return AsyncLLMEngine(model, **options | {"seed": secrets.randbits(63)})
