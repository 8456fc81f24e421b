"""What a batch job and a deployment share: checking an engine's options, and starting one."""

import numbers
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


def check_options(model: Any, options: dict[str, Any]) -> None:
    """Refuse in the caller's process what each engine would refuse in its own."""
    if (parsed := EngineOptions.parse(options)).tensor_parallel_size > 1:
        from pagedkv.engine.ranks.place import check_supported

        check_supported(model, parsed)
    if options.get("seed") is not None:
        raise InvalidArgumentError(
            "seed would make all engines draw the same samples: give it in the sampling parameters"
        )
    if str(options.get("device")) not in ("None", "auto", "cpu", "cuda"):
        raise InvalidArgumentError(
            f"device must be 'cpu' or 'cuda', since Ray chooses the GPU, not {options['device']!r}"
        )


def place(
    options: dict[str, Any], given: Mapping[str, Any] | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """An engine's options with its device, and what Ray sets aside for it: GPUs, if it has any."""
    if not isinstance(given, Mapping | None):
        raise InvalidArgumentError(f"ray_actor_options must be a dict, not {kind_of(given)}")
    device, num_ranks = (
        str(options.get("device") or "auto"),
        options.get("tensor_parallel_size") or 1,
    )
    # A core each could leave none for the tasks that feed the engines, which would wait for ever.
    chosen = {"num_cpus": 0, **(given or {})}
    if chosen.get("num_gpus") is None:
        has_gpu = _cluster_has_gpu() if device == "auto" else device == "cuda"
        chosen["num_gpus"] = num_ranks if has_gpu else 0
    if not isinstance(num_gpus := chosen["num_gpus"], numbers.Real):
        raise InvalidArgumentError(f"num_gpus must be a number, not {num_gpus!r}")
    if device == "auto":  # an actor that was given no GPU still sees all of its machine's
        device = "cuda" if num_gpus else "cpu"
    if device == "cuda" and num_ranks > 1 and 0 < float(num_gpus) < num_ranks:
        raise InvalidArgumentError(
            f"num_gpus is {num_gpus}, but tensor_parallel_size needs {num_ranks}"
        )
    return options | {"device": device}, chosen


def _cluster_has_gpu() -> bool:
    import ray

    if not ray.is_initialized():
        ray.init()
    return "GPU" in ray.cluster_resources()


def start_engine(model: Any, options: dict[str, Any]) -> AsyncLLMEngine:
    # With the default seed, replicas and restarts would all draw the same samples.
    return AsyncLLMEngine(model, **options | {"seed": secrets.randbits(63)})
