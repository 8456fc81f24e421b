"""How many blocks the KV cache gets."""

import warnings
from collections.abc import Callable

import torch

from pagedkv.cache import host_memory
from pagedkv.cache.allocator import MAX_NUM_BLOCKS
from pagedkv.cache.storage import CacheTooLargeError
from pagedkv.engine import progress
from pagedkv.engine.layout import Layout
from pagedkv.engine.limits import Limits
from pagedkv.engine.model import LoadedModel
from pagedkv.engine.options import EngineOptions
from pagedkv.engine.runner import Runner
from pagedkv.engine.sampling.params import count_logprobs
from pagedkv.errors import InvalidArgumentError

MIB = 2**20
CPU_POOL_TOKENS = 16_384
CPU_POOL_SNAPSHOTS = 16
CPU_POOL_BYTES = 4096 * MIB
CPU_SHARE_OF_FREE_MEMORY = 0.5  # the rest is for steps, which are not measured on a CPU
GPU_POOL_SEQUENCES = 512  # of full length; a tiny model has no use for a whole card
GRAPH_BYTES_PER_LAYER = 8 * MIB  # the driver's own memory for all graphs, which torch does not see
SHARE_OF_FREE_MEMORY = 0.95
LOGPROB_BYTES = 12  # an int64 id and a float32 value


def allocated_bytes() -> int:
    """What this process's tensors take on all GPUs. It starts no CUDA context."""
    return sum(map(torch.cuda.memory_allocated, range(torch.cuda.device_count())))


def start_runner(
    runner: Runner,
    loaded: LoadedModel,
    options: EngineOptions,
    limits: Limits,
    used_bytes: int,
    *,
    agree: Callable[[int], int] | None = None,
) -> int:
    """Start `runner` with the pool that the options ask for, and return its number of blocks.

    `agree` turns the number that suits this device into the one that all of several will have.
    """
    num_blocks = choose_num_blocks(runner, loaded, options, limits, used_bytes)
    if agree is not None:
        num_blocks = agree(num_blocks)
    try:
        runner.start(num_blocks, use_graphs=not options.enforce_eager)
    except CacheTooLargeError as error:
        if options.num_blocks is not None:
            raise
        raise CacheTooLargeError(f"{error}; give a smaller kv_cache_memory_bytes") from None
    return num_blocks


def choose_num_blocks(
    runner: Runner, loaded: LoadedModel, options: EngineOptions, limits: Limits, used_bytes: int
) -> int:
    """`used_bytes` is what the engine holds on a GPU so far, mostly weights."""
    device, block_bytes = loaded.device, runner.layout.block_bytes
    fewest = runner.layout.num_tables  # one token takes a block of each group
    if options.num_blocks is not None:
        return options.num_blocks * fewest  # the option counts blocks of all layers
    if options.kv_cache_memory_bytes is not None:
        if not fewest <= options.kv_cache_memory_bytes // block_bytes <= MAX_NUM_BLOCKS:
            raise InvalidArgumentError(
                f"kv_cache_memory_bytes is {options.kv_cache_memory_bytes:,}, "
                f"but a pool has {fewest} to {MAX_NUM_BLOCKS:,} blocks of {block_bytes:,} bytes"
            )
        return options.kv_cache_memory_bytes // block_bytes
    if device.type != "cuda":
        return _cpu_num_blocks(runner.layout)

    # A step's memory is needed twice: in the graphs' pool, and outside it for logprobs.
    num_logprobs = count_logprobs(options.max_logprobs, loaded.model.vocab_size)
    needed = used_bytes + 2 * _step_bytes(runner, num_logprobs, device)
    # The profiling run scores one chunk of tokens. A step may score all, and then join the chunks.
    needed += 2 * limits.max_num_batched_tokens * (1 + num_logprobs) * LOGPROB_BYTES
    needed += loaded.model.num_layers * GRAPH_BYTES_PER_LAYER
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(
        min(options.gpu_memory_utilization * total, SHARE_OF_FREE_MEMORY * (free + used_bytes))
    )
    if allowed - needed < fewest * block_bytes:
        raise InvalidArgumentError(
            f"no memory is left for the KV cache: the model and its largest step need "
            f"{needed // MIB:,} MiB, and {allowed // MIB:,} MiB are free and within "
            "gpu_memory_utilization. Raise that, or lower max_num_seqs, max_num_batched_tokens "
            "or max_logprobs"
        )
    per_seq = runner.layout.num_tables * limits.max_blocks_per_seq + runner.layout.snapshot_blocks
    useful = max(GPU_POOL_SEQUENCES, limits.max_num_seqs) * per_seq
    return min((allowed - needed) // block_bytes, useful)


def _cpu_num_blocks(layout: Layout) -> int:
    block_size, block_bytes, num_tables = layout.block_size, layout.block_bytes, layout.num_tables
    wanted = CPU_POOL_TOKENS // block_size * num_tables
    wanted += CPU_POOL_SNAPSHOTS * layout.snapshot_blocks
    usual = max(num_tables, min(wanted, CPU_POOL_BYTES // block_bytes))
    free = host_memory.free_bytes()
    fitting = int(CPU_SHARE_OF_FREE_MEMORY * free) // block_bytes
    if fitting >= usual:
        return usual
    cause = f"{free // MIB:,} MiB are free on this machine or within its container's limit"
    if fitting < num_tables:
        raise InvalidArgumentError(f"no memory is left for the KV cache: {cause}")
    warnings.warn(
        f"the KV cache holds {fitting // num_tables * block_size:,} tokens, not "
        f"{usual // num_tables * block_size:,}, since only {cause}; "
        "kv_cache_memory_bytes sets its size",
        RuntimeWarning,
        stacklevel=2,
    )
    return fitting


def _step_bytes(runner: Runner, num_logprobs: int, device: torch.device) -> int:
    # Reserved memory only grows, so it shows the peak without resetting the host's statistics.
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved(device)
    with progress.stage("Compiling kernels and measuring the largest step"):
        runner.profile_run(num_logprobs)
        runner.synchronize()
    peak = torch.cuda.memory_reserved(device)
    torch.cuda.empty_cache()
    return peak - before
