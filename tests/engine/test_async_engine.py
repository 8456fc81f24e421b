"""AsyncLLMEngine gives LLM's results, whatever its callers do."""

import asyncio
import gc
import math
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from pagedkv import LLM, AsyncLLMEngine, QueueFullError, RequestOutputKind, SamplingParams
from pagedkv.engine.prompts import PromptReader
from pagedkv.engine.tokenizer_threads import SIZE_LIMITS, size_of
from pagedkv.errors import EngineStoppedError, InvalidArgumentError
from tests.engine.gated import SMALL, GatedToy, until

DELTA = RequestOutputKind.DELTA
SHORT = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True)
ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True, output_kind=DELTA)


@pytest.fixture(scope="module")
def llm():
    llm = LLM("toy", **SMALL)
    yield llm
    llm.shutdown()


@pytest.fixture(scope="module")
def shared_engine():
    engine = AsyncLLMEngine("toy", **SMALL)
    yield engine
    engine.shutdown()


@pytest.fixture
def engine(shared_engine):
    """One engine under a new event loop in each test. It must be left empty."""
    yield shared_engine
    asyncio.run(until(lambda: is_empty(shared_engine)))


@pytest.fixture
def gated():
    model = GatedToy()
    engine = AsyncLLMEngine(model, max_queue_size=3, **SMALL)
    yield model, engine
    model.gate.set()
    engine.shutdown()


def is_empty(engine):
    stats = engine.stats()
    return not stats.num_running + stats.num_waiting and stats.num_free_blocks == stats.num_blocks


def our_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("pagedkv")}


async def collect(outputs):
    return [output async for output in outputs]


def tokens_of(output):
    return [(each.text, each.token_ids, each.finish_reason) for each in output.outputs]


def test_a_request_runs_while_the_loop_is_busy(engine):
    async def main():
        expected = engine.stats().num_generated_tokens + SHORT.max_tokens
        outputs = asyncio.create_task(collect(engine.generate("a", SHORT)))
        await asyncio.sleep(0)
        for _ in range(2000):
            if has_run := engine.stats().num_generated_tokens == expected:
                break
            time.sleep(0.01)
        assert (await outputs)[-1].finished
        return has_run

    assert asyncio.run(main())


def test_many_tasks_get_what_llm_gives(engine, llm):
    prompts = [f"question {index} " * (1 + index % 5) for index in range(24)]
    params = [SamplingParams(max_tokens=3 + index, seed=index, n=2) for index in range(24)]

    async def main():
        return await asyncio.gather(*map(collect, map(engine.generate, prompts, params)))

    expected = llm.generate(prompts, params, use_tqdm=False)
    for outputs, wanted in zip(asyncio.run(main()), expected, strict=True):
        assert tokens_of(outputs[-1]) == tokens_of(wanted)
        assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]


@pytest.mark.parametrize("kind", RequestOutputKind)
def test_a_slow_reader_holds_one_merged_output_and_stalls_nobody(engine, llm, kind):
    params = SamplingParams(
        n=10, max_tokens=12, seed=1, logprobs=1, prompt_logprobs=0, stop="e", output_kind=kind
    )

    async def main():
        stream = await engine.submit({"slow": "Hello"}, params)
        assert (await collect(engine.generate("other", SHORT)))[-1].finished
        await engine.reset_prefix_cache()  # comes after the start, so stats have seen it
        await until(lambda: is_empty(engine))
        assert await engine.reset_prefix_cache() is True  # and this after the last delivery
        return await collect(stream)

    [output] = asyncio.run(main())
    [expected] = llm.generate("Hello", params, use_tqdm=False)
    assert output.finished
    assert tokens_of(output) == tokens_of(expected)
    assert len(output.prompt_logprobs) == 5
    for got, wanted in zip(output.outputs, expected.outputs, strict=True):
        assert [list(entry) for entry in got.logprobs] == [list(e) for e in wanted.logprobs]
        assert got.cumulative_logprob == pytest.approx(wanted.cumulative_logprob, abs=1e-3)
        assert got.stop_reason == wanted.stop_reason


@pytest.mark.parametrize("how", ["cancel", "aclose", "break", "close"])
def test_leaving_aborts_and_frees_the_id(engine, how):
    async def read_one():
        async for _ in engine.generate("Hello", ENDLESS, "id"):
            break

    async def main():
        if how == "cancel":
            task = asyncio.create_task(collect(engine.generate("Hello", ENDLESS, "id")))
            await until(lambda: engine.stats().num_running)
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
        elif how == "aclose":
            outputs = engine.generate("Hello", ENDLESS, "id")
            await anext(outputs)
            await outputs.aclose()
        elif how == "break":
            await read_one()
            await until(lambda: is_empty(engine))  # Python closes the generator a little later
        else:
            with await engine.submit({"id": "Hello"}, ENDLESS) as stream:
                await anext(stream)
            assert await collect(stream) == []
        return await collect(engine.generate("again", SHORT, "id"))

    before = engine.stats().num_generated_tokens
    last = asyncio.run(main())[-1]
    assert (last.prompt, len(last.outputs[0].token_ids)) == ("again", 4)
    assert is_empty(engine)
    assert engine.stats().num_generated_tokens - before < 2000


def test_abort_tells_the_reader(engine):
    async def main():
        stream = await engine.submit({"a": "Hello"}, ENDLESS)
        await anext(stream)
        with pytest.raises(InvalidArgumentError, match="unfinished request"):
            await engine.submit({"b": "fine", "a": "again"})
        await engine.abort(["a", "a", "unknown"])
        assert is_empty(engine)
        await engine.abort("a")
        return await collect(stream)

    [last] = asyncio.run(main())
    assert (last.finished, last.outputs[0].finish_reason) == (True, "abort")


def test_the_loop_runs_during_tokenising_and_an_abort_then_is_not_lost(engine, monkeypatch):
    entered, gate, read = threading.Event(), threading.Event(), PromptReader.read

    def slow_read(self, prompt):
        if prompt == "slow":
            entered.set()
            gate.wait()
        return read(self, prompt)

    async def main():
        slow = asyncio.create_task(collect(engine.generate("slow", ENDLESS, "id")))
        await until(entered.is_set)
        await engine.abort("id")
        heir = await engine.submit({"id": "heir"}, ENDLESS)
        gate.set()
        [aborted] = await slow
        with heir:
            return aborted, await anext(heir)

    monkeypatch.setattr(PromptReader, "read", slow_read)
    aborted, heir = asyncio.run(main())
    assert (aborted.prompt, tokens_of(aborted)) == ("slow", [("", [], "abort")])
    assert (heir.prompt, heir.finished) == ("heir", False)


@pytest.mark.parametrize("kind", ["prompt", "batch", "chat"])
def test_long_prompts_do_not_hold_up_short_ones(engine, monkeypatch, kind):
    entered, gate, check = threading.Event(), threading.Event(), PromptReader.check_text

    def slow_check(self, text):
        if "slow" in text:
            entered.set()
            gate.wait()
            raise InvalidArgumentError("too slow")
        check(self, text)

    def long_job(name):
        if kind == "chat":
            return engine.chat_prompt([{"role": "user", "content": "slow " * 1000}] * 20)
        if kind == "batch":
            return engine.submit({f"{name}-{index}": "slow " * 200 for index in range(100)})
        return engine.submit({name: "slow " * 20_000})

    async def short_jobs():
        chat = await engine.chat_prompt([{"role": "user", "content": "Hello"}])
        return [await collect(engine.generate(each, SHORT)) for each in ("Hello", [1, 2], chat)]

    async def main():
        long = asyncio.gather(*(long_job(str(name)) for name in range(8)), return_exceptions=True)
        try:
            await until(entered.is_set)
            short = asyncio.create_task(short_jobs())
            await until(short.done)
        finally:
            gate.set()
        return await short, await long

    monkeypatch.setattr(PromptReader, "check_text", slow_check)
    short, long = asyncio.run(main())
    assert [outputs[-1].finished for outputs in short] == [True] * 3
    assert all("too slow" in str(error) for error in long)


def test_any_value_has_a_size_even_one_that_holds_itself():
    endless = []
    endless.append(endless)
    assert size_of(endless) > SIZE_LIMITS[-1]
    assert size_of(None, 7, torch.tensor(7)) == 0
    assert size_of([1] * 800) == size_of(torch.ones(800)) == size_of("a" * 100) == 100


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ({"a": "fine", "b": ""}, {}, r"prompts\[1\]: prompt is empty"),
        ({"a": [-1]}, {}, "position 0 holds -1"),
        ({"a": "fine"}, {"priority": "high"}, "priority"),
        ({"a": "fine"}, {"sampling_params": {}}, "sampling_params"),
        ({"a": "x", "b": "y"}, {"sampling_params": SamplingParams(n=4096)}, "max_queue_size"),
        ({1: "fine"}, {}, "request_id"),
        ({}, {}, "prompts"),
    ],
)
def test_a_refusal_queues_nothing(engine, prompts, options, message):
    async def main():
        with pytest.raises(InvalidArgumentError, match=message):
            await engine.submit(prompts, **options)
        return await collect(engine.generate("next", SHORT, "a"))

    before = engine.stats().num_prompt_tokens
    assert asyncio.run(main())[-1].finished
    assert engine.stats().num_prompt_tokens - before == len("next")


@pytest.mark.parametrize("size", [0, 1.5, True])
def test_a_bad_queue_size_is_refused(size):
    with pytest.raises(InvalidArgumentError, match="max_queue_size"):
        AsyncLLMEngine("toy", max_queue_size=size)


def test_the_queue_is_bounded_and_the_loop_runs_during_a_step(gated):
    model, engine = gated

    async def main():
        model.gate.clear()
        pair = await engine.submit({"pair": "Hello"}, SamplingParams(n=2))
        await until(model.is_waiting.is_set)
        with pytest.raises(QueueFullError, match="2 of at most 3"):
            await engine.submit({"a": "one", "b": "too many"})
        third = await engine.submit({"a": "fits"})
        with pytest.raises(QueueFullError):
            await anext(engine.generate("full"))
        third.close()
        fourth = await engine.submit({"b": "has its place"})
        model.gate.set()
        await asyncio.gather(collect(pair), collect(fourth))
        return await collect(await engine.submit({"all": "three"}, SamplingParams(n=3)))

    assert asyncio.run(main())[-1].finished


def test_a_failed_step_reaches_every_waiter_and_new_work_is_refused(gated, caplog):
    model, engine = gated

    async def main():
        model.gate.clear()
        running = await engine.submit({"running": "Hello"}, ENDLESS)
        await until(model.is_waiting.is_set)
        queued = await engine.submit({"queued": "Hello"}, ENDLESS)
        model.error = RuntimeError("the card fell out")
        waiters = asyncio.gather(collect(running), collect(queued), return_exceptions=True)
        model.gate.set()
        errors = await waiters
        chat = engine.chat_prompt([{"role": "user", "content": "new"}])
        later = [collect(engine.generate("new")), engine.check_health(), chat]
        await engine.abort("running")
        return errors + await asyncio.gather(*later, return_exceptions=True)

    for error in asyncio.run(main()):
        assert isinstance(error, EngineStoppedError)
        assert "the card fell out" in str(error)
        assert error.__cause__ is model.error
    assert "the card fell out" in caplog.text


def test_shutdown_fails_readers_ends_its_threads_and_spares_another_engine(engine):
    asyncio.run(collect(engine.generate("first", SHORT)))
    second = AsyncLLMEngine("toy", **SMALL)
    worker = second._worker._thread

    async def main():
        both = [collect(each.generate("Hello", SHORT)) for each in (engine, second)]
        ours, theirs = await asyncio.gather(*both)
        assert tokens_of(ours[-1]) == tokens_of(theirs[-1])
        stream = await second.submit({"a": "Hello"}, ENDLESS)
        before = our_threads()
        second.shutdown()
        second.shutdown()
        assert len(before - our_threads()) >= 2  # the engine's, and a tokenizer's
        for outputs in (stream, second.generate("new")):
            with pytest.raises(EngineStoppedError, match="shut down"):
                await collect(outputs)
        return await collect(engine.generate("Hello", SHORT))

    assert asyncio.run(main())[-1].finished
    assert not worker.is_alive()


def test_an_engine_that_is_dropped_ends_its_threads():
    before = our_threads()
    engine = AsyncLLMEngine("toy", **SMALL)
    asyncio.run(collect(engine.generate("Hello", SHORT)))
    del engine
    asyncio.run(until(lambda: gc.collect() >= 0 and our_threads() <= before))
    assert our_threads() <= before


def test_loops_in_several_threads_share_an_engine(engine, llm):
    def ask(prompt):
        return tokens_of(asyncio.run(collect(engine.generate(prompt, SHORT)))[-1])

    prompts = [f"thread {index}" for index in range(8)]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(ask, prompts))
    assert answers == [tokens_of(each) for each in llm.generate(prompts, SHORT, use_tqdm=False)]


@pytest.mark.gpu
def test_shutdown_returns_the_gpu_memory():
    before = torch.cuda.memory_allocated()
    engine = AsyncLLMEngine("toy", **SMALL | {"num_blocks": 2**17})
    assert torch.cuda.memory_allocated() - before > 2**30
    asyncio.run(collect(engine.generate("Hello", SHORT)))
    engine.shutdown()
    assert torch.cuda.memory_allocated() - before < 2**27  # torch keeps cuBLAS's workspaces


@pytest.mark.gpu
def test_an_engine_is_built_and_shut_down_while_another_steps(engine, llm):
    """The newcomer captures its graphs and empties torch's cache under the other's feet."""
    params = SamplingParams(max_tokens=24, seed=1, logprobs=1, ignore_eos=True)
    [expected] = llm.generate("Hello", params, use_tqdm=False)

    def visit():
        second = AsyncLLMEngine("toy", **SMALL)
        try:
            return asyncio.run(collect(second.generate("Hello", params)))[-1]
        finally:
            second.shutdown()

    async def main():
        visitor, outputs = asyncio.create_task(asyncio.to_thread(visit)), []
        while not visitor.done():
            outputs.append((await collect(engine.generate("Hello", params)))[-1])
        return [*outputs, await visitor]

    for output in asyncio.run(main()):
        assert tokens_of(output) == tokens_of(expected)


def test_a_reader_at_rest_gets_no_output_made_for_it_until_it_wakes_or_the_end(monkeypatch):
    engine, now = AsyncLLMEngine("toy", device="cpu", num_blocks=256), [-1.0]
    monkeypatch.setattr("pagedkv.engine.loop.time", types.SimpleNamespace(monotonic=lambda: now[0]))
    step, counts = engine._engine.step, []

    def counting_step():
        outputs = step()
        counts.extend(len(each.outputs[0].token_ids) for each in outputs)
        count = engine._engine.stats().num_generated_tokens
        now[0] = math.inf if count == 4 else -1.0  # it is at rest for all but the fifth step
        return outputs

    async def read():
        params = SamplingParams(max_tokens=9, ignore_eos=True, output_kind=RequestOutputKind.DELTA)
        with await engine.submit({"id": "a"}, params) as stream:
            return sum([len(each.outputs[0].token_ids) async for each in stream])

    monkeypatch.setattr(engine._engine, "step", counting_step)
    assert asyncio.run(read()) == 9
    assert counts == [5, 4]
    engine.shutdown()


@pytest.mark.parametrize("event", ["abort", "sleep", "shutdown", "failure", "cancel"])
def test_a_rest_loses_no_token_and_holds_none_past_its_end(gated, event):
    model, engine = gated

    async def main():
        model.gate.clear()
        with await engine.submit({"id": "a"}, ENDLESS) as stream:
            rest = asyncio.create_task(stream.rest(3600))
            await asyncio.sleep(0)
            model.gate.set()
            await until(lambda: engine.stats().num_generated_tokens > 2)
            if event == "abort":
                await engine.abort("id")
            elif event == "sleep":
                await engine.sleep()
            elif event == "shutdown":
                engine.shutdown()
            elif event == "failure":
                model.error = KeyError("broken")
            else:
                rest.cancel()
            [part] = (await asyncio.wait_for(anext(stream), 20)).outputs
            assert part.finish_reason == ("abort" if event == "abort" else None)
            if event != "cancel":
                await until(lambda: len(part.token_ids) == engine.stats().num_generated_tokens)
            if event in ("shutdown", "failure"):
                with pytest.raises(EngineStoppedError):
                    await anext(stream)

    asyncio.run(main())
