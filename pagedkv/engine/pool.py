"""How many blocks the KV cache gets."""

import torch

from pagedkv.engine.model import LoadedModel
from pagedkv.engine.options import EngineOptions, Limits
from pagedkv.engine.runner import Runner
from pagedkv.errors import InvalidArgumentError

MIB = 2**20
CPU_POOL_TOKENS = 16_384
CPU_POOL_BYTES = 4096 * MIB
GPU_POOL_SEQUENCES = 512  # of full length; a tiny model has no use for a whole card
GRAPH_BYTES_PER_LAYER = 8 * MIB  # the driver's own memory for all graphs, which torch does not see
SHARE_OF_FREE_MEMORY = 0.95


def allocated_bytes() -> int:
    """What this process's tensors take on all GPUs. It starts no CUDA context."""
    return sum(map(torch.cuda.memory_allocated, range(torch.cuda.device_count())))


def choose_num_blocks(
    runner: Runner, loaded: LoadedModel, options: EngineOptions, limits: Limits, used_bytes: int
) -> int:
    """`used_bytes` is what the engine holds on a GPU so far, mostly weights."""
    device, block_bytes = loaded.device, runner.bytes_per_block
    if options.num_blocks is not None:
        return options.num_blocks
    if options.kv_cache_memory_bytes is not None:
        if options.kv_cache_memory_bytes < block_bytes:
            raise InvalidArgumentError(
                f"kv_cache_memory_bytes is {options.kv_cache_memory_bytes:,}, "
                f"but one block takes {block_bytes:,}"
            )
        return options.kv_cache_memory_bytes // block_bytes
    if device.type != "cuda":
        return max(1, min(CPU_POOL_TOKENS // limits.block_size, CPU_POOL_BYTES // block_bytes))

    # A step's memory is needed twice: in the graphs' pool, and outside it for logprobs.
    needed = used_bytes + 2 * _step_bytes(runner, options, device)
    needed += loaded.model.num_layers * GRAPH_BYTES_PER_LAYER
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(
        min(options.gpu_memory_utilization * total, SHARE_OF_FREE_MEMORY * (free + used_bytes))
    )
    if allowed - needed < block_bytes:
        raise InvalidArgumentError(
            f"no memory is left for the KV cache: the model and its largest step need "
            f"{needed // MIB:,} MiB, and {allowed // MIB:,} MiB are free and within "
            "gpu_memory_utilization. Raise that, or lower max_num_seqs or max_num_batched_tokens"
        )
    useful = max(GPU_POOL_SEQUENCES, limits.max_num_seqs) * limits.max_blocks_per_seq
    return min((allowed - needed) // block_bytes, useful)


def _step_bytes(runner: Runner, options: EngineOptions, device: torch.device) -> int:
    # Reserved memory only grows, so it shows the peak without resetting the host's statistics.
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved(device)
    runner.rehearse(max(options.max_logprobs, 0))
    runner.synchronize()
    peak = torch.cuda.memory_reserved(device)
    torch.cuda.empty_cache()
    return peak - before
