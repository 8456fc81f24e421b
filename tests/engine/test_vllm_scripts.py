"""A script written for vLLM runs with its import changed, or hears at once all that it cannot."""

import asyncio
import copy
import dataclasses
import functools
import io
import json
import pickle

import pytest
from tqdm import tqdm

from pagedkv import (
    LLM,
    AsyncEngineArgs,
    AsyncLLMEngine,
    EngineArgs,
    LLMEngine,
    SamplingParams,
    TextPrompt,
    TokensPrompt,
)
from pagedkv.engine import keywords
from pagedkv.engine.options import EngineOptions
from pagedkv.errors import InvalidArgumentError
from tests.engine.test_llm import GREEDY, HELLO, drain, generate, make, tokens

# The signature of vLLM 0.26's LLM with its defaults, and then what scripts often add.
ASKING_NOTHING = json.loads("""{
    "runner": "auto", "convert": "auto", "tokenizer": null, "tokenizer_mode": "auto",
    "skip_tokenizer_init": false, "trust_remote_code": false, "allowed_local_media_path": "",
    "allowed_media_domains": null, "tensor_parallel_size": 1, "dtype": "auto", "quantization": null,
    "revision": null, "tokenizer_revision": null, "chat_template": null, "seed": 0,
    "gpu_memory_utilization": 0.92, "cpu_offload_gb": 0, "offload_group_size": 0,
    "offload_num_in_group": 1, "offload_prefetch_step": 1, "offload_params": null,
    "enforce_eager": false, "enable_return_routed_experts": false,
    "disable_custom_all_reduce": false, "hf_token": null, "hf_overrides": null,
    "mm_processor_kwargs": null, "pooler_config": null, "structured_outputs_config": null,
    "profiler_config": null, "attention_config": null, "kv_cache_memory_bytes": null,
    "compilation_config": null, "quantization_config": null, "logits_processors": null,
    "spec_method": null, "spec_model": null, "spec_tokens": null,

    "swap_space": 0, "enable_chunked_prefill": true, "disable_log_stats": true, "task": "generate",
    "pipeline_parallel_size": 1, "enable_lora": false, "max_lora_rank": 64, "download_dir": null,
    "distributed_executor_backend": "mp", "generation_config": "vllm", "model_impl": "auto",
    "load_format": "hf", "cudagraph_metrics": true, "collect_detailed_traces": null,
    "tokenizer_pool_size": 0, "max_context_len_to_capture": 8192, "engine_use_ray": false,
    "max_log_len": 100, "mamba_ssm_cache_dtype": "auto", "enable_reasoning": false
}""")


@pytest.fixture(scope="module")
def llm():
    return make()


def test_arguments_that_ask_for_nothing_change_nothing(llm):
    params = dataclasses.replace(
        GREEDY, best_of=1, bad_words=[], structured_outputs=None, spaces_between_special_tokens=True
    )
    outputs = make(**ASKING_NOTHING).generate(
        [TextPrompt(prompt="Hi", multi_modal_data={}), TokensPrompt(prompt_token_ids=[72, 105])],
        params,
        use_tqdm=False,
        lora_request=[None, None],
        tokenization_kwargs={},
    )
    assert tokens(outputs) == tokens(generate(llm, "Hi")) * 2
    assert SamplingParams(n=3, best_of=3) == SamplingParams(n=3)
    options = {"lora_request": None, "chat_template_content_format": "auto", "use_tqdm": False}
    assert llm.chat(HELLO, GREEDY, **options)[0].prompt == "user: Hi\nassistant: "


def test_one_error_lists_all_that_is_unsupported_or_misspelt(llm):
    engine = {"pipeline_parallel_size": 2, "hf_overrides": {"a": None}, "hf_token": "secret"}
    engine |= {"load_format": "gguf", "kv_cache_dtype": "fp8_e5m2", "generation_config": "a/b"}
    for call, faults, harmless in [
        (make, engine | {"enable_chunked_prefill": False, "swap_spase": None}, "enable_lora"),
        (SamplingParams, {"best_of": 2, "guided_decoding": [], "temprature": 1}, "extra_args"),
        (functools.partial(llm.generate, "a"), {"lora_request": [1], "x": 1}, "prompt_token_ids"),
        (functools.partial(llm.chat, HELLO), {"lora_request": "a", "x": 1}, "tokenization_kwargs"),
        (lambda **keys: generate(llm, keys), {"multi_modal_data": {1: 2}, "x": 1}, "prompt_embeds"),
    ]:
        with pytest.raises(InvalidArgumentError) as caught:
            call(**faults, **{harmless: None})
        assert all(repr(name) in str(caught.value) for name in faults)
        assert harmless not in str(caught.value)
        assert "secret" not in str(caught.value)
    with pytest.raises(InvalidArgumentError, match="did you mean 'tensor_parallel_size'"):
        make(tensor_paralel_size=1)


def test_values_that_name_what_we_do_anyway_are_accepted():
    parse = EngineOptions.parse
    assert parse({"max_model_len": -1, "tokenizer_revision": "main"}) == EngineOptions()
    assert parse({"revision": "v2", "tokenizer_revision": "v2"}) == EngineOptions(revision="v2")
    for options in ({}, {"revision": "v1"}, {"revision": "v2", "tokenizer": "another"}):
        with pytest.raises(InvalidArgumentError, match="tokenizer_revision"):
            parse({"tokenizer_revision": "v2"} | options)


def test_the_cache_may_be_given_the_models_own_dtype():
    options = EngineOptions.parse({"dtype": "bfloat16", "kv_cache_dtype": "bfloat16"})
    assert options == EngineOptions(dtype="bfloat16")
    for dtype in ("auto", "float16"):
        with pytest.raises(InvalidArgumentError, match="kv_cache_dtype"):
            EngineOptions.parse({"dtype": dtype, "kv_cache_dtype": "bfloat16"})


def test_no_option_of_ours_is_listed_as_ignored():
    assert not keywords.ENGINE.keys() & EngineOptions.__dataclass_fields__
    assert not keywords.SAMPLING.keys() & SamplingParams.__dataclass_fields__


def test_engine_args_start_an_engine():
    args = AsyncEngineArgs(model="toy", device="cpu", num_gpu_blocks_override=3, swap_space=4)
    args.max_model_len = 20
    for engine in (
        LLMEngine.from_engine_args(args, usage_context=None),
        LLM.from_engine_args(args).llm_engine,
        LLM(**dataclasses.asdict(args)).llm_engine,
    ):
        assert (engine.max_model_len, engine.stats().num_blocks) == (20, 3)
    args.enable_lora = True
    for call in (lambda: LLM.from_engine_args(args), lambda: EngineArgs("toy", enable_lora=True)):
        with pytest.raises(InvalidArgumentError, match="enable_lora"):
            call()


def test_an_async_script_runs(llm):
    engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs("toy", device="cpu", num_blocks=9))

    async def answer(**arguments):
        return [each async for each in engine.generate("Hi", GREEDY, "id", **arguments)][-1:]

    async def script():
        with pytest.raises(InvalidArgumentError, match=r"'lora_request'.*'priorty'"):
            await answer(lora_request="a", priorty=1, trace_headers={})
        with pytest.raises(InvalidArgumentError, match="'device'"):
            await engine.reset_prefix_cache(device="gpu")
        assert await engine.reset_prefix_cache(True, reset_connector=False) is True
        return await answer(lora_request=None, trace_headers=None, data_parallel_rank=None)

    try:
        assert engine.stats().num_blocks == 9
        assert engine.get_default_sampling_params() == SamplingParams()
        assert tokens(asyncio.run(script())) == tokens(generate(llm, "Hi"))
    finally:
        engine.shutdown()


def test_chat_takes_priorities_and_a_progress_bar():
    shown = io.StringIO()
    bar = functools.partial(tqdm, file=shown)
    first, second = make(max_num_seqs=1).chat([HELLO] * 2, GREEDY, priority=[1, 0], use_tqdm=bar)
    assert second.first_token_time < first.first_token_time
    assert "2/2" in shown.getvalue()


@pytest.mark.parametrize("resets_running", [False, True])
def test_the_prefix_cache_can_be_reset_while_requests_run(llm, resets_running):
    expected, engine = tokens(generate(llm, "hello")), llm.llm_engine
    engine.add_request("id", "hello", GREEDY, arrival_time=1.0, lora_request=None)
    engine.step()
    assert llm.reset_prefix_cache(reset_running_requests=resets_running) is True
    assert llm.stats().num_waiting == resets_running
    assert tokens(drain(engine).values()) == expected


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    config = {"model_type": "llama", "vocab_size": 257, "hidden_size": 32, "intermediate_size": 32}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 100}
    (folder / "config.json").write_text(json.dumps(config))
    defaults = {"temperature": 0.6, "top_k": 1, "max_new_tokens": 5}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    return folder


def test_the_checkpoints_defaults_fill_in_only_what_a_request_does_not_give(checkpoint):
    ours = make(checkpoint, load_format="dummy")
    auto = make(checkpoint, load_format="dummy", generation_config="auto")
    filled = SamplingParams(temperature=0.6, top_k=1, max_tokens=5)
    assert ours.get_default_sampling_params() == SamplingParams()
    assert auto.get_default_sampling_params() == filled

    expected, bare = tokens(generate(ours, [1], filled)), SamplingParams(seed=1)
    copies = [copy.deepcopy(bare), pickle.loads(pickle.dumps(bare)), dataclasses.replace(bare)]
    for params in (None, bare, *copies):
        assert tokens(generate(auto, [1], params)) == expected

    given = SamplingParams(seed=1, temperature=1.0, max_tokens=16)
    given.top_k = 0
    assert tokens(generate(auto, [1], given)) == tokens(generate(ours, [1], bare)) != expected
    assert len(tokens(generate(auto, [1], SamplingParams(min_tokens=7)))[0]) == 7
    with pytest.raises(InvalidArgumentError, match="generation_config"):
        make(generation_config="automatic")
