"""Small engines, and ways to push their blocks out."""

from pagedkv import LLM, SamplingParams
from tests.engine.layered import text
from tests.engine.test_layer_kinds import SMALL, poisoned

HOST = {"kv_offloading_size": 0.002}
NOTHING = SamplingParams(max_tokens=0)


def start(model, **options):
    return poisoned(LLM(model, **SMALL | {"num_blocks": 16, "async_scheduling": True} | options))


def churn(llm, length=40):
    """One-off prompts, of twice as many tokens as the pool holds."""
    stats = llm.stats()
    for seed in range(2 * stats.num_blocks * stats.block_size // length + 1):
        llm.generate(text(length, 1000 + seed), NOTHING, use_tqdm=False)


def sources(output):
    """The tokens of its hit that came from the pool, the host and the store."""
    below = output.num_host_cached_tokens, output.num_store_cached_tokens
    return output.num_cached_tokens - sum(below), *below
