"""A lost rank fails every caller, and no process stays behind."""

import asyncio
import contextlib
import gc
import subprocess

import psutil
import pytest

from pagedkv import LLM, AsyncLLMEngine, SampledAttention, SamplingParams
from pagedkv.engine.ranks import children
from pagedkv.engine.runner import Runner
from pagedkv.errors import EngineStoppedError, RankLostError
from tests.engine.ranks import processes

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("leaves_nothing")]
ENDLESS = SamplingParams(max_tokens=2000, ignore_eos=True)
CPU = {"device": "cpu"}

PARENT = """
import sys
from pagedkv import LLM, SamplingParams

llm = LLM(sys.argv[1], load_format="dummy", device="cpu", tensor_parallel_size=2)
print("started", flush=True)
while True:
    llm.generate([[1]], SamplingParams(max_tokens=99), use_tqdm=False)
"""


@pytest.fixture
def start(write_config):
    def make(kind, size, timeout=None, **sizes):
        folder = write_config(num_attention_heads=6, num_key_value_heads=6, **sizes)
        options = {"tensor_parallel_size": size, "distributed_timeout_seconds": timeout}
        return kind(folder, load_format="dummy", **options, **CPU)

    return make


def test_a_killed_rank_fails_every_stream_and_ends_the_third(start):
    engine = start(AsyncLLMEngine, 3)
    others = processes.followers(engine)

    async def drain(stream):
        with pytest.raises(EngineStoppedError, match="rank 2 has ended"):
            async for _ in stream:
                pass

    async def main():
        streams = [engine.generate([index], ENDLESS) for index in range(3)]
        for stream in streams:
            await anext(stream)
        others[-1].kill()
        await asyncio.gather(*map(drain, streams), drain(engine.generate([1], ENDLESS)))

    asyncio.run(main())
    processes.wait_until_gone(others)
    engine.shutdown()


def test_an_async_engine_with_sampled_attention_until_it_loses_a_rank_while_idle():
    sampled = SampledAttention("prop", num_samples=8, min_length=16)
    engine = AsyncLLMEngine("toy", tensor_parallel_size=2, sampled_attention=sampled, **CPU)

    async def generate(seed):
        stream = engine.generate("ab" * 30, SamplingParams(seed=seed, temperature=0))
        return [each async for each in stream][-1].outputs[0].token_ids

    first, again, other = (asyncio.run(generate(seed)) for seed in (3, 3, 4))
    assert first == again != other

    processes.followers(engine)[0].kill()
    processes.wait_until(lambda: not engine._worker._thread.is_alive())
    with pytest.raises(EngineStoppedError, match="rank 1 has ended"):
        asyncio.run(engine.check_health())
    engine.shutdown()


@pytest.mark.parametrize("when", ["importing", "generating"])
def test_a_killed_parent_leaves_no_orphan(write_config, when):
    with processes.python("-c", PARENT, write_config(), stdout=subprocess.PIPE) as parent:
        if when == "generating":
            processes.line_with("started", parent.stdout)

        def ranks():
            with contextlib.suppress(psutil.Error):  # an import may run a short-lived program
                return [each for each in parent.children() if "ranks.child" in str(each.cmdline())]

        others = processes.wait_until(ranks)
        parent.kill()
        parent.wait()
        processes.wait_until_gone(others)


def test_a_stalled_rank(start):
    llm = start(LLM, 2, timeout=1)
    [other] = processes.followers(llm)
    other.suspend()
    with pytest.raises(RankLostError, match="a rank has stalled: a step took over 1 s"):
        llm.generate([[1]], ENDLESS)
    processes.wait_until_gone([other])
    llm.shutdown()


@pytest.mark.skipif(not psutil.LINUX, reason="it limits another process's memory")
def test_a_rank_that_runs_out_of_memory(start):
    llm = start(LLM, 2, intermediate_size=2**16)
    llm.generate([[1]], SamplingParams(max_tokens=2))
    [other] = processes.followers(llm)
    other.rlimit(psutil.RLIMIT_AS, (other.memory_info().vms + 2**26,) * 2)
    with pytest.raises(RankLostError, match=r"rank 1 has failed: .*allocate"):
        llm.generate([[1] * 1000], ENDLESS)
    processes.wait_until_gone([other])
    llm.shutdown()


def test_a_fault_of_rank_0_ends_the_others_and_is_the_cause(start, monkeypatch):
    def fail(*_):
        raise MemoryError("no room")

    llm = start(LLM, 2)
    others = processes.followers(llm)
    monkeypatch.setattr(Runner, "_run", fail)
    with pytest.raises(RankLostError, match="rank 0 has failed: MemoryError: no room") as caught:
        llm.generate([[1]], ENDLESS)
    assert isinstance(caught.value.__cause__, MemoryError)
    processes.wait_until_gone(others)
    llm.shutdown()


def test_a_rank_that_cannot_start(start, monkeypatch):
    monkeypatch.setattr(children, "_PROGRAM", "raise SystemExit(3)")
    with pytest.raises(RankLostError, match="rank 1 has ended with status 3"):
        start(LLM, 2)


def test_a_forgotten_engine_takes_its_ranks_along(start):
    others = processes.followers(start(LLM, 2))
    gc.collect()
    processes.wait_until_gone(others)
