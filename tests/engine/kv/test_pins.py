"""Pins, counts and events, as the author of an agent server or a router uses them."""

import asyncio
import gc
import weakref

import pytest

from pagedkv import AsyncLLMEngine, LLMEngine, SamplingParams
from pagedkv.cache import block_hashes
from pagedkv.errors import EngineStoppedError, InvalidArgumentError, PinLimitError
from tests.engine.kv.helpers import HOST, churn, start
from tests.engine.layered import Layered, generate_and_check, text
from tests.engine.test_layer_kinds import MODELS
from tests.engine.test_llm import GREEDY, SMALL, assert_idle, drain, generate, make, tokens


@pytest.mark.parametrize("length", [16, 18])
@pytest.mark.parametrize("name", MODELS)
def test_a_pin_outlasts_other_prompts(name, length):
    model, prompt = Layered(*MODELS[name]), text(length)
    llm = start(model, num_blocks=24)
    with llm.pin(prompt) as pin:
        churn(llm)
        assert (pin.num_tokens, pin.active) == (16, True)
        assert llm.count_cached_tokens(prompt) == (length - 1) // 4 * 4
        assert llm.count_cached_tokens([*prompt, 1]) == 16
        assert llm.stats().num_pinned_blocks > 0
    assert (pin.end_reason, llm.stats().num_pinned_blocks) == ("released", 0)
    assert generate_and_check(llm, model, [[*prompt, 1]])[0].num_cached_tokens == 16


def test_counting_changes_nothing_and_minds_the_salt():
    llm, prompt = make(), text(14)
    generate(llm, {"prompt_token_ids": prompt, "cache_salt": "a"})
    before = llm.stats(), list(llm.llm_engine._tables._allocator._kept)
    prompts = [{"prompt_token_ids": prompt, "cache_salt": salt} for salt in ("a", "b", None)]
    assert list(map(llm.count_cached_tokens, prompts)) == [12, 0, 0]
    assert (llm.stats(), list(llm.llm_engine._tables._allocator._kept)) == before
    churn(llm)
    assert llm.count_cached_tokens(prompts[0]) == 0


def test_a_pin_ends_with_its_ttl():
    llm, now = make(), [0]
    llm.llm_engine._keeper.pins.clock = lambda: now[0]
    pin = llm.pin(text(9), ttl=5)
    now[0] = 4.9
    assert (pin.active, llm.stats().num_free_blocks) == (True, 14)
    now[0] = 5
    assert pin.end_reason == "expired"
    assert_idle(llm)


def test_pins_past_their_share_are_refused_before_anything_is_computed():
    llm = make(max_pinned_share=0.25)
    first, second = llm.pin(text(12)), llm.pin(text(16))  # a common block counts once
    before = llm.stats()
    with pytest.raises(PinLimitError, match="needs 2 more blocks, but pins hold 4 and may hold 4"):
        llm.pin(text(8, 1))
    assert llm.stats() == before
    second.release()
    second.release()
    assert (first.active, llm.stats().num_pinned_blocks) == (True, 3)


@pytest.mark.parametrize("ttl", [0, -1, float("nan"), "5", True])
def test_a_bad_ttl_is_refused(ttl):
    with pytest.raises(InvalidArgumentError, match="ttl"):
        make().pin("hello", ttl=ttl)


@pytest.mark.parametrize(("length", "max_tokens"), [(44, 2), (4, 42)])
def test_the_newest_pin_gives_way_to_a_request_that_could_never_run(length, max_tokens, caplog):
    llm, params = make(), SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
    old, new = llm.pin(text(16, 1)), llm.pin(text(16, 2))
    assert tokens(generate(llm, text(length), params)) == tokens(
        generate(make(), text(length), params)
    )
    assert (old.end_reason, new.end_reason) == (None, "displaced")
    assert "gave way" in caplog.text


def test_a_released_pin_lets_a_waiting_request_in():
    engine = make().llm_engine
    pin = engine.pin(text(32, 1))
    engine.add_request("long", [1], SamplingParams(max_tokens=9, ignore_eos=True))
    engine.add_request("large", text(36), SamplingParams(max_tokens=9))
    engine.step()
    assert engine.stats().num_waiting == 1
    pin.release()
    engine.step()
    assert engine.stats().num_waiting == 0


def test_a_pin_says_that_it_did_not_survive(monkeypatch):
    llm = make()
    pin = llm.pin(text(9))
    llm.reset_prefix_cache()
    assert pin.end_reason == "cleared"
    pin = llm.pin(text(9))
    with monkeypatch.context() as patch:
        patch.setattr(llm.llm_engine._runner, "launch", lambda step: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            generate(llm, "hello")
    pin.release()
    assert pin.end_reason == "cleared"
    assert_idle(llm)


def test_other_requests_lose_nothing_while_a_pin_is_computed():
    engine = make(async_scheduling=True).llm_engine
    engine.add_request("a", "hi", GREEDY)
    engine.step()
    assert engine.pin(text(30)).num_tokens == 28
    assert tokens(drain(engine).values()) == tokens(generate(make(), "hi"))


def test_a_pin_does_not_keep_a_dropped_engine_alive():
    gc.disable()
    try:
        engine = LLMEngine("toy", device="cpu", **SMALL, **HOST)
        pin, pool = engine.pin("hello"), weakref.ref(engine._runner.blocks.stores[0])
        del engine
        assert pool() is None
    finally:
        gc.enable()
    pin.release()


def test_events_name_the_blocks_of_each_tier():
    llm, prompt = make(**HOST), text(9)
    hashes = block_hashes(prompt, 4, salt="a")
    generate(llm, {"prompt_token_ids": prompt, "cache_salt": "a"}, SamplingParams(max_tokens=0))
    assert llm.take_kv_events() == [("stored", "device", each, 0) for each in hashes]
    assert llm.take_kv_events() == []
    churn(llm)
    seen = [event[:2] for event in llm.take_kv_events() if event.block_hash == hashes[0]]
    assert sorted(seen) == [("removed", "device"), ("stored", "host")]
    llm.reset_prefix_cache()
    assert [event[:2] for event in llm.take_kv_events()] == [
        ("cleared", "device"),
        ("cleared", "host"),
    ]


def test_the_async_engine_has_the_same_calls(tmp_path):
    async def until(condition):
        while not condition():
            await asyncio.sleep(0.005)

    async def main():
        pin = await engine.pin(text(18))
        assert (pin.num_tokens, await engine.count_cached_tokens(text(18))) == (16, 16)
        assert len(await engine.take_kv_events()) == 4
        with pytest.raises(PinLimitError):
            await engine.pin(text(30, 1))
        await engine.pin(text(8, 2), ttl=0.05)
        pin.release()
        await until(lambda: engine.stats().num_free_blocks == 16)  # with no step in between

        cancelled = asyncio.ensure_future(engine.pin(text(30, 3)))
        await until(lambda: engine.stats().num_free_blocks < 16)
        if not cancelled.cancel():
            cancelled.result().release()
        await until(lambda: engine.stats().num_free_blocks == 16)

        assert await engine.export_kv(text(21, 4), tmp_path / "kv") == 20
        await engine.reset_prefix_cache()
        assert await engine.import_kv(tmp_path / "kv") == 20
        with pytest.raises(InvalidArgumentError, match="does not exist"):
            await engine.import_kv(tmp_path / "none")
        [output] = [out async for out in engine.generate(text(21, 4), SamplingParams(max_tokens=1))]
        assert output.num_cached_tokens == 20
        engine.shutdown()
        with pytest.raises(EngineStoppedError):
            await engine.take_kv_events()

    engine = AsyncLLMEngine("toy", device="cpu", **SMALL)
    try:
        asyncio.run(asyncio.wait_for(main(), 60))
    finally:
        engine.shutdown()


def test_ctrl_c_while_a_pin_tidies_up_leaves_no_request(monkeypatch):
    llm = make()
    abort = llm.llm_engine.abort_request

    def interrupt(request_id):
        monkeypatch.setattr(llm.llm_engine, "abort_request", abort)
        raise KeyboardInterrupt

    monkeypatch.setattr(llm.llm_engine, "abort_request", interrupt)
    with pytest.raises(KeyboardInterrupt):
        llm.pin(text(9))
    assert not llm.llm_engine.has_unfinished_requests()
