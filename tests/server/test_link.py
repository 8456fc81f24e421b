"""The parts of the link between the engine's process and the one for HTTP."""

import asyncio
import contextlib
import pickle
import socket
import threading

import pytest

pytest.importorskip("fastapi")

from pagedkv import AsyncLLMEngine, SamplingParams
from pagedkv.engine.sampling import RequestOutputKind
from pagedkv.errors import EngineStoppedError, InvalidArgumentError
from pagedkv.server.process import host, packing
from pagedkv.server.process.link import Link
from pagedkv.server.process.remote import Description, RemoteEngine
from tests.engine.gated import SMALL, until

PROMPT = {"prompt_token_ids": [5] * 40}
STREAMED = {"output_kind": RequestOutputKind.DELTA}


@pytest.fixture(scope="module")
def engine():
    engine = AsyncLLMEngine("toy", device="cpu", **SMALL)
    yield engine
    engine.shutdown()


@contextlib.asynccontextmanager
async def connected(engine):
    """The child's side, and the far end, on which nobody listens yet."""
    near, far = socket.socketpair()
    remote, is_lost = RemoteEngine(Description.of(engine)), asyncio.Event()
    await remote.connect(near, is_lost.set)
    with far:
        yield remote, far
        with contextlib.suppress(OSError):
            far.shutdown(socket.SHUT_RDWR)
        await is_lost.wait()


@contextlib.asynccontextmanager
async def both_sides(engine):
    async with connected(engine) as (remote, far):
        link = await Link.open(far.dup())
        listener = host._Host(engine, link)
        work = [
            asyncio.create_task(each) for each in (link.listen(listener), listener.send_outputs())
        ]
        yield remote, listener
        for task in work:
            task.cancel()


def test_an_output_crosses_whole(engine):
    async def run():
        params = SamplingParams(n=2, logprobs=2, prompt_logprobs=1, stop="e", seed=0, **STREAMED)
        return [each async for each in engine.generate("Hello", params)]

    prompts = {}
    for index, output in enumerate(asyncio.run(run())):
        data = pickle.dumps(packing.pack(output, is_first=not index))
        assert packing.unpack(pickle.loads(data), prompts) == output
        assert (b"Hello" in data) == (not index)


def test_a_whole_replys_logprobs_are_packed_off_the_loop(engine, monkeypatch):
    threads = []

    def pack(*arguments, **options):
        threads.append(threading.current_thread())
        return packing.pack(*arguments, **options)

    async def run():
        params = SamplingParams(logprobs=1, output_kind=RequestOutputKind.FINAL_ONLY)
        async with both_sides(engine) as (remote, _):
            stream = await remote.submit({"a": PROMPT, "b": PROMPT}, params, priority=0)
            return {each.request_id async for each in stream}

    monkeypatch.setattr(host, "pack", pack)
    assert asyncio.run(run()) == {"a", "b"}
    assert len(threads) == 2
    assert threading.current_thread() not in threads


def test_neither_side_keeps_anything_of_a_call(engine):
    async def run():
        endless = SamplingParams(max_tokens=2000, ignore_eos=True, **STREAMED)
        async with both_sides(engine) as (remote, listener):
            stream = await remote.submit({"a": PROMPT}, SamplingParams(**STREAMED), priority=0)
            assert [each async for each in stream][-1].finished
            with pytest.raises(InvalidArgumentError):
                await remote.submit({"a": [-1]}, endless, priority=0)
            (await remote.submit({"a": PROMPT}, endless, priority=0)).close()
            for turns in range(1, 8):
                call = asyncio.create_task(remote.submit({str(turns): PROMPT}, endless, priority=0))
                for _ in range(turns):
                    await asyncio.sleep(0)
                if not call.cancel():
                    call.result().close()
            await remote.check_health()
            await until(lambda: not listener._tasks and not engine._worker._tickets)
            assert remote._answers == remote._readings == {}

    asyncio.run(run())


def test_a_pin_that_is_made_just_as_its_caller_leaves_is_released(engine, monkeypatch):
    async def run():
        pin, made = await engine.pin(PROMPT, 60), asyncio.Future()
        monkeypatch.setattr(engine, "pin", lambda *_: made)
        async with both_sides(engine) as (_, listener):
            listener.on_pin(0, PROMPT, 60)
            await asyncio.sleep(0)
            made.set_result(pin)
            listener.on_cancel(0)
            await until(lambda: not listener._tasks)
        return pin.end_reason

    assert asyncio.run(run()) == "released"


def test_health_waits_for_the_engines_process(engine):
    async def run():
        async with connected(engine) as (remote, _):
            question = asyncio.create_task(remote.check_health())
            await asyncio.sleep(0)
        with pytest.raises(EngineStoppedError, match="process has ended"):
            await question

    asyncio.run(run())
