"""What an engine says of itself."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class EngineStats:
    """The engine's state now, and its totals since it started."""

    block_size: int
    num_blocks: int  # each is room for `block_size` tokens of all layers
    num_free_blocks: int  # cached blocks that no request holds count as free
    num_blocks_at_peak: int  # the most that requests have held in any step
    num_running: int
    num_waiting: int
    num_preemptions: int
    num_prompt_tokens: int
    num_cached_tokens: int  # the prompt tokens that were found in the prefix cache
    num_generated_tokens: int
    num_pinned_blocks: int = 0
    num_host_blocks: int = 0
    num_used_host_blocks: int = 0
    num_host_cached_tokens: int = 0  # those of the cached tokens that came from host memory
    num_store_cached_tokens: int = 0  # and those that came from the kv_store
    num_store_errors: int = 0
    num_draft_tokens: int = 0  # that speculative decoding has verified
    num_accepted_tokens: int = 0  # those of them that saved a step
