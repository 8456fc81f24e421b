"""The programs on the pages about keeping K and V run."""

import pytest

from tests.test_ways_in import programs


@pytest.mark.parametrize(
    ("page", "word"),
    [
        ("kv-reuse.md", "llm.pin"),
        ("kv-reuse.md", "MemoryStore"),
        ("engine.md", "prompt_logprobs_start"),
        ("cache.md", "Pins"),
        ("cache.md", "set_eviction_policy"),
        ("scheduler.md", "RankedQueue"),
    ],
)
def test_the_page_runs(page, word):
    [program] = [each for each in programs(page) if word in each]
    exec(program, {})
