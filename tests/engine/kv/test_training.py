"""New weights between rollouts, and sleep."""

import asyncio
import gc
import weakref

import pytest
import torch
from safetensors.torch import load_file

from pagedkv import LLM, AsyncLLMEngine, SamplingParams
from pagedkv.engine.model_tensors import named_weights
from pagedkv.engine.training.stowing import Stowed
from pagedkv.errors import EngineAsleepError, EngineStoppedError, InvalidArgumentError
from tests.engine.kv.helpers import HOST, churn, sources, start
from tests.engine.layered import Layered, generate_and_check, text
from tests.engine.model.conftest import SIZES
from tests.engine.test_layer_kinds import MODELS
from tests.engine.test_llm import GREEDY, SMALL, assert_idle, drain, generate, make, tokens

NORM = "model.layers.0.input_layernorm.weight"


def random_model(kind, seed, **settings):
    import transformers

    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        weight.data.normal_(1 if "norm" in name else 0, 0.2, generator=generator)
    return model


@pytest.mark.parametrize(
    ("kind", "settings", "route"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, "native"),
        ("qwen3", {"tie_word_embeddings": True, "head_dim": 16}, "native"),
        pytest.param("qwen2", {}, "transformers", marks=pytest.mark.slow),
        # Its checkpoint has other names, and a tensor for each expert.
        pytest.param("mixtral", {"num_local_experts": 3}, "transformers", marks=pytest.mark.slow),
    ],
)
def test_new_weights_match_transformers_and_retire_every_tier(kind, settings, route, tmp_path):
    random_model(kind, 0, **settings).save_pretrained(tmp_path)
    llm = make(tmp_path, model_impl=route, kv_store=tmp_path / "store", **HOST)
    addresses = lambda: [  # noqa: E731
        each.data_ptr() for each in named_weights(llm.llm_engine._runner._model).values()
    ]
    before, old, pin = addresses(), generate(llm, text(21)), llm.pin(text(8))
    churn(llm)
    llm.reset_prefix_cache()
    generate(llm, text(21))

    new = random_model(kind, 1, **settings)
    llm.load_weights(new.named_parameters())
    [output] = generate(llm, text(21), SamplingParams(max_tokens=0, prompt_logprobs=0))
    right = new(torch.tensor([text(21)])).logits[0].log_softmax(-1)[range(20), text(21)[1:]]
    ours = [next(iter(entry.values())).logprob for entry in output.prompt_logprobs[1:]]
    assert ours == pytest.approx(right.tolist(), abs=1e-3)
    llm.load_weights(iter(random_model(kind, 2, **settings).state_dict().items()))
    assert (llm.count_cached_tokens(text(21)), pin.active, addresses()) == (0, False, before)

    llm.load_weights(load_file(tmp_path / "model.safetensors"))
    [again] = generate(llm, text(21))
    assert (tokens([again]), sources(again)) == (tokens(old), (0, 0, 20))  # they are right again


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (("model.norm.weigth", torch.ones(64)), "did you mean 'model.norm.weight'"),
        (("model.norm.weight", torch.ones(1)), r"shape \[1\], but the model's has \[64\]"),
        (("model.norm.weight", torch.ones(64, dtype=torch.int8)), "torch.int8"),
        (("model.norm.weight", torch.ones(64, device="meta")), "with its data"),
        (("model.norm.weight", [1.0] * 64), "pair"),
        ((NORM, torch.ones(64)), "new values differ"),
        ("model.norm.weight", "pair"),
    ],
)
def test_a_refused_update_changes_nothing(bad, cause):
    llm = make()
    [before], pin = generate(llm, text(21)), llm.pin(text(8))
    with pytest.raises(InvalidArgumentError, match=cause):
        llm.load_weights(iter([(NORM, torch.zeros(64)), bad]))
    [after] = generate(llm, text(21))
    assert (tokens([after]), after.num_cached_tokens, pin.active) == (tokens([before]), 20, True)


def test_a_running_request_goes_on_under_the_new_weights_alone():
    llm, fresh, update = make(async_scheduling=True), make(), {NORM: torch.linspace(-2, 2, 64)}
    llm.llm_engine.add_request("a", text(6), GREEDY)
    [early] = llm.llm_engine.step()
    for each in llm, fresh:
        each.load_weights(update)
    [[first, *rest]] = tokens(drain(llm.llm_engine).values())
    assert [first] == early.outputs[0].token_ids
    assert rest == tokens(generate(fresh, [*text(6), first]))[0][:5]


def test_a_model_object_keeps_its_weights_to_itself():
    llm = start(Layered(*MODELS["shapes"]))
    with pytest.raises(InvalidArgumentError, match="level 2 would take the weights"):
        llm.sleep(level=2)
    with pytest.raises(InvalidArgumentError, match=r"no torch\.nn\.Module"):
        llm.load_weights({})
    with pytest.raises(InvalidArgumentError, match="level must be 1 or 2"):
        llm.sleep(3)
    assert not llm.is_sleeping()


@pytest.mark.parametrize("name", ["latent", "everything"])
def test_sleep_lets_go_of_the_pool(name):
    model = Layered(*MODELS[name])
    llm = start(model, **HOST)
    generate_and_check(llm, model, [text(21)])
    pool = weakref.ref(llm.llm_engine._runner.blocks.stores[0].untyped_storage())
    llm.sleep()
    llm.sleep()
    assert (pool(), llm.is_sleeping()) == (None, True)
    for call in (lambda: generate(llm, [1])), (lambda: llm.pin([1])), llm.llm_engine.step:
        with pytest.raises(EngineAsleepError):
            call()
    llm.wake_up()
    llm.wake_up()
    generate_and_check(llm, model, [text(21)], n=2)
    llm.sleep()
    llm.shutdown()
    with pytest.raises(EngineStoppedError):
        llm.wake_up()


@pytest.mark.parametrize("level", [1, 2])
def test_requests_and_the_host_tier_outlast_sleep(level):
    llm = make(async_scheduling=True, **HOST)
    expected = tokens(generate(llm, text(21))), tokens(generate(make(), text(9, 1)))
    llm.llm_engine.add_request("a", text(9, 1), GREEDY)
    for _ in range(3):
        llm.llm_engine.step()
    llm.sleep(level=level)
    assert llm.count_cached_tokens(text(21)) == 20
    llm.wake_up()
    assert tokens(drain(llm.llm_engine).values()) == expected[1]
    outputs = generate(llm, text(21))
    assert (tokens(outputs), sources(outputs[0])) == (expected[0], (0, 20, 0))
    assert_idle(llm)


def test_stowing_empties_every_tensor_and_brings_it_back(tmp_path):
    llm = make(kv_store=tmp_path)  # which has read the weights
    model, expected = llm.llm_engine._runner._model, tokens(generate(llm, "hello"))
    storages = [each.untyped_storage() for each in named_weights(model).values()]
    stowed = Stowed(model, torch.device("cpu"))
    stowed.stow()
    stowed.stow()
    assert sum(each.nbytes() for each in storages) == 0
    stowed.fetch()
    llm.reset_prefix_cache()
    assert tokens(generate(llm, "hello")) == expected


def test_an_async_engine_pauses_its_requests():
    async def main():
        params = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
        stream = engine.generate("hi", params)
        outputs = [await anext(stream)]
        await engine.sleep(level=2)
        with pytest.raises(EngineAsleepError):
            await anext(engine.generate("hi"))
        with pytest.raises(InvalidArgumentError, match="no weight"):
            await engine.load_weights({"a": torch.ones(1)})
        await engine.load_weights({NORM: torch.ones(64)})  # as it was
        assert await engine.is_sleeping()
        await engine.wake_up()
        outputs += [output async for output in stream]
        assert tokens(outputs[-1:]) == tokens(generate(make(), "hi", params))

    engine = AsyncLLMEngine("toy", device="cpu", **SMALL)
    try:
        asyncio.run(asyncio.wait_for(main(), 60))
    finally:
        engine.shutdown()


def test_a_generator_that_fills_one_buffer_again_is_refused():
    llm, buffer = make(), torch.empty(64)
    values = {NORM: 2.0, "model.norm.weight": 3.0}
    with pytest.raises(InvalidArgumentError, match=f"{NORM} and model.norm.weight .* same memory"):
        llm.load_weights((name, buffer.fill_(value)) for name, value in values.items())
    llm.load_weights([(name, buffer) for name in values])  # here nothing can have been overwritten


@pytest.mark.slow
@pytest.mark.parametrize("deterministic", [False, True])
def test_shutdown_frees_the_weights_without_the_collector(tmp_path, deterministic):
    random_model("llama", 0).save_pretrained(tmp_path)
    llm = LLM(tmp_path, model_impl="transformers", deterministic=deterministic, **SMALL)
    weights = llm.llm_engine._runner._model.module.parameters()
    storages = [weakref.ref(weight.untyped_storage()) for weight in weights]
    gc.collect()
    gc.disable()
    try:
        llm.shutdown()
        assert [storage for storage in storages if storage() is not None] == []
    finally:
        gc.enable()
