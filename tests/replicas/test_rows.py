"""A batch's rows, with no cluster."""

import asyncio

import pytest

pytest.importorskip("pyarrow")

import pyarrow as pa

from pagedkv import LLM, AsyncLLMEngine, SamplingParams
from pagedkv.errors import EngineStoppedError, InvalidArgumentError
from pagedkv.ray import engines, rows
from tests.engine.gated import SMALL

GREEDY = SamplingParams(temperature=0, max_tokens=3)
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def engine():
    engine = AsyncLLMEngine("toy", device="cpu", **SMALL)
    yield engine
    engine.shutdown()


def table_of(given):
    return pa.Table.from_struct_array(pa.array(given))


def run(engine, table, params=GREEDY):
    return asyncio.run(rows.with_results(engine, table, params))


def test_each_kind_of_row_gets_what_llm_gives(engine):
    own = {"temperature": 1.0, "seed": 3, "n": 2, "logprobs": 0}
    given = [
        {"prompt": "Hello", "id": 2**62 + 1},
        {"prompt_token_ids": [1, 2, 3], "cache_salt": "tenant"},
        {"messages": HELLO, "cache_salt": "tenant"},
        {"prompt": "Hello", "sampling_params": own},
        {"prompt": "Hello", "sampling_params": {"max_tokens": 1}},
    ]
    llm = LLM("toy", device="cpu", **SMALL)
    expected = [
        *llm.generate(["Hello", {"prompt_token_ids": [1, 2, 3]}], GREEDY, use_tqdm=False),
        *llm.chat(HELLO, GREEDY, use_tqdm=False),
        *llm.generate("Hello", SamplingParams(max_tokens=3, **own), use_tqdm=False),
        *llm.generate("Hello", SamplingParams(temperature=0, max_tokens=1), use_tqdm=False),
    ]
    result = run(engine, table := table_of(given))
    assert result.select(table.column_names) == table
    for row, output in zip(result.to_pylist(), expected, strict=True):
        assert (row["error"], row["num_prompt_tokens"]) == (None, len(output.prompt_token_ids))
        for ours, theirs in zip(row["outputs"], output.outputs, strict=True):
            assert (ours["text"], ours["token_ids"]) == (theirs.text, theirs.token_ids)
            assert ours["finish_reason"] == theirs.finish_reason
            if theirs.logprobs is not None:
                assert sum(ours["logprobs"]) == pytest.approx(theirs.cumulative_logprob, abs=1e-3)


def test_a_salt_keeps_rows_apart(engine):
    def hit(salt):
        table = table_of(
            [{"messages": [{"role": "user", "content": "x" * 40}], "cache_salt": salt}]
        )
        return run(engine, table)["num_cached_tokens"][0].as_py()

    assert [hit(salt) > 0 for salt in "aab"] == [False, True, False]


@pytest.mark.parametrize(
    ("bad", "kind", "words"),
    [
        ({"prompt": None}, "InvalidArgumentError", "exactly one of"),
        ({"prompt": "a", "messages": HELLO}, "InvalidArgumentError", "exactly one of"),
        ({"prompt": ""}, "InvalidArgumentError", "empty"),
        ({"prompt": "x" * 3000}, "ContextLengthError", "max_model_len"),
        ({"prompt_token_ids": [1, -1]}, "InvalidArgumentError", "-1"),
        ({"prompt_token_ids": [1, None]}, "InvalidArgumentError", "None"),
        ({"messages": [{"content": "a"}]}, "InvalidArgumentError", "role"),
        ({"messages": "Hello"}, "InvalidArgumentError", "messages"),
        ({"prompt": "a", "cache_salt": 3}, "InvalidArgumentError", "cache_salt"),
        ({"prompt": "a", "sampling_params": "hot"}, "InvalidArgumentError", "sampling_params"),
        ({"prompt": "a", "sampling_params": {"top_p": 2}}, "InvalidArgumentError", "top_p"),
        ({"prompt": "a", "sampling_params": {"heat": 2}}, "InvalidArgumentError", "heat"),
        ({"prompt": "a", "sampling_params": {"logprobs": 2}}, "InvalidArgumentError", "logprobs"),
    ],
)
def test_a_bad_row_gets_an_error_and_harms_no_other(engine, bad, kind, words):
    result = run(engine, table_of([bad, {"prompt": "Hello"}]))
    failed, good = result.to_pylist()
    assert (failed["outputs"], failed["error"]["type"]) == (None, kind)
    assert words in failed["error"]["message"]
    assert (good["error"], len(good["outputs"][0]["token_ids"])) == (None, 3)
    assert result.select(rows.RESULTS.names).schema == rows.RESULTS


def test_text_that_is_not_utf8_is_one_rows_error(engine):
    prompts = pa.array([b"\xff", b"Hello"]).view(pa.string())
    failed, good = run(engine, pa.table({"prompt": prompts}))["error"].to_pylist()
    assert "UTF-8" in failed["message"]
    assert good is None


@pytest.mark.parametrize(
    ("row", "words"), [({"text": "a"}, "needs one of"), ({"prompt": "a", "error": 1}, "overwrite")]
)
def test_wrong_columns_fail_the_batch(engine, row, words):
    with pytest.raises(InvalidArgumentError, match=words):
        run(engine, table_of([row]))


def test_an_engines_failure_is_not_blamed_on_the_rows():
    engine = AsyncLLMEngine("toy", device="cpu", **SMALL)
    engine.shutdown()
    with pytest.raises(EngineStoppedError):
        run(engine, table_of([{"prompt": "a"}]))


@pytest.mark.parametrize("options", [{"seed": 1}, {"device": "cuda:1"}, {"block_sise": 16}])
def test_wrong_options_are_refused_before_any_engine_starts(options):
    with pytest.raises(InvalidArgumentError, match=next(iter(options))):
        engines.check_options("toy", options)


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [("toy", {"kv_store": "/unused"}, "kv_store"), (object(), {}, "a model object")],
)
def test_what_ranks_cannot_do_is_refused_before_any_engine_starts(model, options, words):
    with pytest.raises(InvalidArgumentError, match=f"{words} is not supported with tensor_par"):
        engines.check_options(model, options | {"tensor_parallel_size": 2})


def test_an_engine_takes_no_gpu_but_those_that_ray_sets_aside():
    assert engines.place({}, {"num_gpus": 0})[0]["device"] == "cpu"
    assert engines.place({}, {"num_gpus": 0.5})[0]["device"] == "cuda"
    assert engines.place({"device": "cpu"}, {"num_gpus": 1})[0]["device"] == "cpu"
    options = {"device": "cuda", "tensor_parallel_size": 4}
    assert engines.place(options, None) == (options, {"num_cpus": 0, "num_gpus": 4})
    for wrong in 0.5, 1, "4":
        with pytest.raises(InvalidArgumentError, match="num_gpus"):
            engines.place(options, {"num_gpus": wrong})


def test_engines_draw_different_samples():
    drawn = []
    for _ in range(2):
        engine = engines.start_engine("toy", {"device": "cpu", **SMALL})
        drawn.append(run(engine, table_of([{"prompt": "a"}]), SamplingParams(ignore_eos=True)))
        engine.shutdown()
    assert drawn[0] != drawn[1]
