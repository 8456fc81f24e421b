"""The engine's sizes, and their defaults for a device and a model."""

import dataclasses
import math
from collections.abc import Sequence

import torch

from pagedkv.engine.model import Model
from pagedkv.engine.model.specs import KVSpec, LayerSpec, StateSpec, read_layer_specs
from pagedkv.engine.options import EngineOptions
from pagedkv.errors import InvalidArgumentError

GPU_BLOCK_SIZE = 128
CPU_BLOCK_SIZE = 16
GPU_TOKEN_BUDGET = 4096
# A full step of a wide model would stall its streams, and its products are near full speed sooner.
WIDE_MODEL_TOKENS_BESIDE_STREAMS = 1024
WIDE_MODEL_WIDTH = 4096  # of all query heads together
# A step of any size past a few dozen tokens reads all experts, and each gets only a share of them.
EXPERTS_TOKEN_BUDGET = 8192
CPU_TOKEN_BUDGET = 1024
GPU_MAX_NUM_SEQS = 256
CPU_MAX_NUM_SEQS = 64
# Every row has a recurrent state of its own, so a model with large ones gets fewer rows.
GPU_SHARE_FOR_STATES = 0.2
CPU_BYTES_FOR_STATES = 2**29


@dataclasses.dataclass(frozen=True)
class Limits:
    """The sizes that buffers and graphs are built for."""

    block_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_tokens_beside_streams: int | None = None

    @classmethod
    def choose(cls, options: EngineOptions, device: torch.device, model: Model) -> "Limits":
        """Fill in the defaults for this device and model."""
        model_len = model.max_model_len
        if (options.max_model_len or 0) > model_len:
            raise InvalidArgumentError(
                f"max_model_len is {options.max_model_len:,}, but the model's limit is "
                f"{model_len:,}"
            )
        on_gpu = device.type == "cuda"
        specs, max_model_len = read_layer_specs(model), options.max_model_len or model_len
        num_seqs = options.max_num_seqs or _num_seqs(device, specs)
        budget = options.max_num_batched_tokens or max(_token_budget(on_gpu, model), num_seqs)
        beside_streams = None
        if on_gpu and not options.max_num_batched_tokens and _is_wide_and_dense(model):
            beside_streams = max(WIDE_MODEL_TOKENS_BESIDE_STREAMS, num_seqs)
        return cls(
            block_size=_block_size(options.block_size, on_gpu, specs, max_model_len),
            max_model_len=max_model_len,
            max_num_seqs=min(num_seqs, budget),  # each sequence of a step takes a token or more
            max_num_batched_tokens=budget,
            max_tokens_beside_streams=beside_streams,
        )

    @property
    def max_blocks_per_seq(self) -> int:
        return -(-self.max_model_len // self.block_size)

    def binding(self, size: int | None) -> int | None:
        """The size of a window or chunk, or `None` if no sequence can outgrow it."""
        return None if size is None or size >= self.max_model_len else size


def _block_size(
    asked: int | None, on_gpu: bool, specs: Sequence[LayerSpec], max_model_len: int
) -> int:
    """A chunk of chunked attention must begin with a block."""
    chunks = {spec.chunk for spec in specs if isinstance(spec, KVSpec) and spec.chunk}
    common = math.gcd(*(chunk for chunk in chunks if chunk < max_model_len))
    if asked and common % asked:
        raise InvalidArgumentError(
            f"block_size must divide {common:,}, for the model's chunked attention, not be {asked}"
        )
    return asked or math.gcd(common, GPU_BLOCK_SIZE if on_gpu else CPU_BLOCK_SIZE)


def _num_seqs(device: torch.device, specs: Sequence[LayerSpec]) -> int:
    on_gpu = device.type == "cuda"
    usual = GPU_MAX_NUM_SEQS if on_gpu else CPU_MAX_NUM_SEQS
    state_bytes = sum(spec.nbytes for spec in specs if isinstance(spec, StateSpec))
    if not state_bytes:
        return usual
    allowed = CPU_BYTES_FOR_STATES
    if on_gpu:
        allowed = int(GPU_SHARE_FOR_STATES * torch.cuda.get_device_properties(device).total_memory)
    return max(1, min(usual, allowed // state_bytes))


def _token_budget(on_gpu: bool, model: Model) -> int:
    if not on_gpu:
        return CPU_TOKEN_BUDGET
    return EXPERTS_TOKEN_BUDGET if getattr(model, "has_experts", False) else GPU_TOKEN_BUDGET


def _is_wide_and_dense(model: Model) -> bool:
    is_wide = model.num_heads * model.head_dim >= WIDE_MODEL_WIDTH
    return is_wide and not getattr(model, "has_experts", False)
