"""Which device a rank has, and what cannot be combined with several ranks."""

import os
from typing import Any, NamedTuple

import torch

from pagedkv.engine.options import EngineOptions, resolve_device
from pagedkv.errors import InvalidArgumentError


class Place(NamedTuple):
    rank: int
    size: int
    local_rank: int
    local_size: int  # the ranks on this machine

    @property
    def is_one_machine(self) -> bool:
        return self.local_size == self.size

    def device(self, options: EngineOptions) -> torch.device:
        device = resolve_device(options.device)
        if device.type == "cpu":
            return device
        if names_one_card(options):
            has_size = options.num_blocks or options.kv_cache_memory_bytes
            if not (options.enforce_eager and has_size):
                raise InvalidArgumentError(
                    f"device {str(options.device)!r} would put all ranks on one card. Leave it "
                    "out, and choose cards with CUDA_VISIBLE_DEVICES; or for a test, add "
                    "enforce_eager=True and num_blocks"
                )
            return device
        if (num_gpus := torch.cuda.device_count()) < self.local_size:
            raise InvalidArgumentError(
                f"tensor_parallel_size is {self.size}, which needs {self.local_size} GPUs on this "
                f"machine, but torch sees {num_gpus}"
            )
        return torch.device("cuda", self.local_rank)


def names_one_card(options: EngineOptions) -> bool:
    return ":" in str(options.device)


def check_supported(model: Any, options: EngineOptions) -> None:
    if not isinstance(model, str | os.PathLike):
        raise unsupported("a model object")
    asked = {
        "kv_offloading_size": options.kv_offloading_size,
        "kv_store": options.kv_store is not None,  # an empty store may be false
        "deterministic": options.deterministic,
        "speculative_config": options.speculative_config,
    }
    for name, is_asked in asked.items():
        if is_asked:
            raise unsupported(name)


def unsupported(what: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{what} is not supported with tensor_parallel_size above 1")
