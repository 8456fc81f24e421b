"""Blocks come back from host memory and from a store as they left."""

import concurrent.futures
import itertools
import threading
import time

import pytest
import torch

from pagedkv import LLM, SampledAttention, SamplingParams
from pagedkv.cache.tiers import store as store_link
from pagedkv.errors import InvalidArgumentError
from tests.engine.kv.helpers import HOST, NOTHING, churn, sources, start
from tests.engine.layered import Layered, generate_and_check, text
from tests.engine.test_layer_kinds import MODELS
from tests.engine.test_llm import GREEDY, assert_idle, drain, generate, make, tokens
from tests.scheduler.test_scheduler_machine import interrupted
from tests.test_layout import run_without

SCORED = SamplingParams(temperature=0, max_tokens=4, logprobs=2, ignore_eos=True)


class DictStore(dict):
    put = dict.__setitem__


@pytest.mark.parametrize(
    ("name", "kv_cache_dtype"),
    [*((name, "auto") for name in MODELS), ("latent", "fp8"), ("everything", "fp8")],
)
def test_a_hit_in_the_host_has_the_bits_of_one_in_the_pool(name, kv_cache_dtype):
    llm = start(Layered(*MODELS[name]), kv_cache_dtype=kv_cache_dtype, **HOST)
    generate(llm, text(21), NOTHING)
    [near] = generate(llm, text(21), SCORED)
    churn(llm)
    assert llm.count_cached_tokens(text(21)) == 20
    [far] = generate(llm, text(21), SCORED)
    assert (sources(near), sources(far)) == ((20, 0, 0), (0, 20, 0))
    assert far.outputs == near.outputs
    assert llm.stats().num_host_cached_tokens == 20
    assert_idle(llm)


@pytest.mark.parametrize("name", MODELS)
def test_a_store_serves_another_engine(name, tmp_path):
    model = Layered(*MODELS[name])
    first = start(model, kv_store=tmp_path)
    generate_and_check(first, model, [text(21)])
    first.shutdown()
    second = start(Layered(*MODELS[name]), kv_store=str(tmp_path))
    assert second.count_cached_tokens(text(21)) == 20
    [output] = generate_and_check(second, model, [text(21)], n=3)
    assert sources(output) == (0, 0, 20)
    assert second.stats().num_store_cached_tokens == 20


def test_a_hit_may_be_longer_than_the_host_and_come_from_all_tiers():
    store, block_gib = DictStore(), 2 * 2 * 4 * 32 * 4 / 2**30
    llm = make(kv_store=store, kv_offloading_size=2 * block_gib)
    assert llm.stats().num_host_blocks == 2
    [first] = generate(llm, text(41))
    llm.reset_prefix_cache()
    generate(llm, text(9), NOTHING)
    [again] = generate(llm, text(41))
    assert (sources(again), tokens([again])) == ((8, 0, 32), tokens([first]))


def test_a_preempted_sequence_comes_back_from_the_host(monkeypatch):
    def run(**options):
        llm, counts = make(max_num_batched_tokens=64, **options), []
        launch = llm.llm_engine._runner.launch
        patched = lambda step: (counts.append(step.num_tokens), launch(step))[1]  # noqa: E731
        monkeypatch.setattr(llm.llm_engine._runner, "launch", patched)
        params = SamplingParams(temperature=0, max_tokens=36, ignore_eos=True)
        outputs = generate(llm, [text(24, 1), text(24, 2)], params)
        assert llm.stats().num_preemptions == 1
        return tokens(outputs), sum(counts)

    (plain, num_plain), (tiered, num_tiered) = run(), run(**HOST)
    assert tiered == plain
    assert num_tiered <= 2 * (24 + 35) + 4 < num_plain - 20


def test_a_pool_that_is_large_enough_copies_nothing():
    llm = make(num_blocks=64, **HOST)
    generate(llm, [text(20, seed) for seed in range(4)])
    assert llm.stats().num_used_host_blocks == 0


def test_the_pool_and_a_smaller_host_add_up():
    llm = make(num_blocks=16, kv_offloading_size=12 * 2048 / 2**30)
    prompts = [text(17, seed) for seed in range(5)]  # 20 whole blocks
    for prompt in prompts * 3:
        [output] = generate(llm, prompt, NOTHING)
    assert list(map(llm.count_cached_tokens, prompts)) == [16] * 5
    assert output.num_cached_tokens == 16


@pytest.mark.parametrize(
    "change",
    [
        {"kv_cache_dtype": "fp8"},
        {"dtype": "bfloat16"},
        {"block_size": 8},
        {"sampled_attention": SampledAttention("prop", min_length=4)},
        "weights",
        "salt",
    ],
    ids=str,
)
def test_a_store_has_nothing_for_another_model_or_tenant(change):
    store, prompt = DictStore(), {"prompt_token_ids": text(21)}
    first = make(kv_store=store)
    generate(first, prompt)
    first.shutdown()
    assert make(kv_store=store).count_cached_tokens(prompt) == 20
    other = make(kv_store=store, **change if isinstance(change, dict) else {})
    if change == "weights":
        other.load_weights({"model.layers.0.self_attn.k_norm.weight": torch.full([16], 1.001)})
    if change == "salt":
        prompt["cache_salt"] = "another"
    assert other.count_cached_tokens(prompt) == generate(other, prompt)[0].num_cached_tokens == 0


@pytest.mark.parametrize("pause", ["at the start", "reset", "sleep"])
def test_a_model_object_that_is_changed_in_place_gets_no_old_blocks(pause):
    store, model = DictStore(), Layered(*MODELS["shapes"])
    earlier = start(model, kv_store=store)
    generate(earlier, text(21))
    earlier.shutdown()
    llm = start(model, kv_store=store, **HOST)
    if pause != "at the start":
        assert generate(llm, text(21))[0].num_cached_tokens == 20
        llm.sleep() if pause == "sleep" else llm.reset_prefix_cache()
    model.embedding.mul_(1.5)
    llm.wake_up()
    assert generate_and_check(llm, model, [text(21)])[0].num_cached_tokens == 0


@pytest.mark.parametrize("fault", ["__contains__", "get", "put", "flipped", "cut", "swapped"])
def test_a_failing_store_is_a_miss_and_a_warning(fault):
    class Failing(DictStore):
        pass

    store, expected = Failing(), tokens(generate(make(), text(21)))
    llm = make(kv_store=store)
    generate(llm, text(21))
    llm.reset_prefix_cache()
    names = list(store)
    if fault == "put":
        store.clear()
    if hasattr(store, fault):
        setattr(Failing, fault, lambda *_: 1 / 0)
    else:
        good = store[names[2]]
        flipped = good[:-1] + bytes([good[-1] ^ 1])
        store[names[2]] = {"flipped": flipped, "cut": good[:-1], "swapped": store[names[1]]}[fault]
    with pytest.warns(RuntimeWarning, match="kv_store could not"):  # noqa: PT031
        [output] = generate(llm, text(21))
        llm.reset_prefix_cache()
    assert tokens([output]) == expected
    assert output.num_cached_tokens == (0 if hasattr(store, fault) else 8)
    assert llm.stats().num_store_errors > 0
    assert_idle(llm)
    if not hasattr(store, fault):  # computing it has mended it
        assert generate(llm, text(21))[0].num_cached_tokens == 20


@pytest.mark.parametrize("ending", ["answers", "times out", "is aborted"])
def test_only_the_request_that_needs_a_slow_store_waits(ending, monkeypatch):
    class Slow(DictStore):
        def get(self, name):
            assert gate.wait(60)
            return super().get(name)

    gate, llm = threading.Event(), make(kv_store=Slow())
    expected, engine = tokens(generate(llm, text(21))), llm.llm_engine
    llm.reset_prefix_cache()
    engine.add_request("stored", text(21), GREEDY)
    engine.add_request("other", text(9, 1), GREEDY)
    try:
        while not any(output.finished for output in engine.step()):
            pass
        assert (engine.get_num_unfinished_requests(), engine.stats().num_waiting) == (1, 1)
        if ending == "answers":
            gate.set()
            assert sources(drain(engine)["stored"]) == (0, 0, 20)
        elif ending == "times out":
            monkeypatch.setattr(store_link, "TIMEOUT_SECONDS", 0.01)
            with pytest.warns(RuntimeWarning, match="has taken over 0.01 seconds"):
                assert tokens(drain(engine).values()) == expected
            monkeypatch.undo()
        else:
            engine.abort_request("stored")
        assert_idle(llm)
    finally:
        gate.set()


@pytest.mark.parametrize("stride", [499, pytest.param(101, marks=pytest.mark.slow)])
def test_ctrl_c_anywhere_loses_no_block_and_serves_no_wrong_one(stride):
    model = Layered(MODELS["window"][0])
    llm = start(model, num_blocks=5, kv_store=DictStore(), kv_offloading_size=4 * 512 / 2**30)

    def work():
        for seed in 0, 1, 0:
            generate(llm, text(13, seed), NOTHING)
        llm.pin(text(5), ttl=1e-9)

    for line_number in itertools.count(step=stride):
        if not interrupted(work, line_number):
            break
        generate_and_check(llm, model, [text(13)], max_tokens=1)
        llm.llm_engine._tables.check()
        llm.llm_engine._keeper._tiers.check()
    assert line_number > 5000


@pytest.mark.slow
def test_a_process_that_just_ends_leaves_all_its_blocks_in_the_folder(tmp_path):
    options = {"block_size": 4, "kv_store": str(tmp_path), "kv_offloading_size": 4096 / 2**30}
    program = f"""
from pagedkv import SamplingParams, LLM
from tests.engine.layered import Layered, text
from pagedkv.engine.model import KVSpec
llm = LLM(Layered(KVSpec(2, 1, 16)), **{options!r})
llm.generate(text(201), SamplingParams(max_tokens=0), use_tqdm=False)
"""
    run_without([], program)
    [output] = generate(LLM(Layered(MODELS["shapes"][0]), **options), text(201))
    assert sources(output) == (0, 0, 200)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kv_offloading_size": -1}, "kv_offloading_size must be"),
        ({"kv_offloading_size": "4"}, "kv_offloading_size must be"),
        ({"kv_offloading_size": float("nan")}, "kv_offloading_size must be"),
        ({"kv_offloading_size": 1e-9}, "one block takes 2,048"),
        ({"kv_offloading_size": 2**20}, "are free on this machine"),
        ({"kv_offloading_size": 1, "enable_prefix_caching": False}, "enable_prefix_caching"),
        ({"kv_store": {}}, "has no put"),
        ({"kv_store": ""}, "empty path"),
        ({"kv_store": __file__}, "must be a folder"),
        ({"kv_store_size": 1}, "needs a kv_store"),
        ({"max_pinned_share": 1.5}, "max_pinned_share"),
    ],
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        make(**options)


def test_a_hit_is_credited_whichever_sample_fetched_it(tmp_path, monkeypatch):
    first = start(Layered(*MODELS["hybrid"]), kv_store=tmp_path)
    generate(first, text(21), NOTHING)
    first.shutdown()
    second = start(Layered(*MODELS["hybrid"]), kv_store=tmp_path)
    tiers = second.llm_engine._keeper._tiers
    collect = tiers._collect_answers

    def answer_the_first_sample_last():
        late = {key: tiers._questions.pop(key) for key in [*tiers._questions] if key[1] == 0}
        collect()
        tiers._questions |= late
        if tiers._loader.loads:
            concurrent.futures.wait(late.values())
            collect()

    monkeypatch.setattr(tiers, "_collect_answers", answer_the_first_sample_last)
    [output] = generate(second, text(21), SamplingParams(n=2, max_tokens=1))
    assert sources(output) == (0, 0, 20)


def test_no_thread_of_the_store_outlives_the_engine():
    class SlowToLetGo(DictStore):
        def put(self, key, value):
            self[key] = value
            local.last = Lingering()  # freed when the thread ends

    class Lingering:
        def __del__(self):
            time.sleep(0.05)

    local, before = threading.local(), set(threading.enumerate())
    llm = make(kv_store=SlowToLetGo())
    generate(llm, text(9), NOTHING)
    threads = set(threading.enumerate()) - before
    llm.shutdown()
    assert threads
    assert not any(each.is_alive() for each in threads if each.name == "pagedkv-store")


def test_a_full_folder_loses_the_tail_of_a_prefix_before_its_head(tmp_path):
    def fill(*prompts, **options):
        llm = make(kv_store=tmp_path, **options)
        for prompt in prompts:
            generate(llm, prompt, NOTHING)
        llm.shutdown()

    size = make().stats().block_size
    old, new = text(8 * size + 1, 1), text(4 * size + 1, 2)
    fill(old[: 4 * size + 1], old)  # the second turn finds the head in the pool, and reads nothing
    files = list(tmp_path.glob("*.kv"))
    assert len(files) == 8
    fill(new, kv_store_size=10.5 * files[0].stat().st_size / 2**30)
    reader, num_left = make(kv_store=tmp_path), sum(each.exists() for each in files)
    assert 4 <= num_left < 8
    assert reader.count_cached_tokens(old) == num_left * size
    assert reader.count_cached_tokens(new) == 4 * size
