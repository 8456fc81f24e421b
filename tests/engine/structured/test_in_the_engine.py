"""Constraints hold in the engine, whatever else it does meanwhile."""

import asyncio
import json
import re
import subprocess
import sys

import pytest
import torch

from bench import structured
from bench.architectures.tiny import tiny_model
from pagedkv import (
    LLM,
    AsyncLLMEngine,
    ConstraintError,
    GrammarError,
    RequestOutputKind,
    SampledAttention,
    SamplingParams,
    StructuredOutputsParams,
)
from pagedkv.errors import EngineStoppedError, InvalidArgumentError
from tests.engine.dialects import QUESTION, TOOLS
from tests.engine.kv.helpers import HOST, churn, start
from tests.engine.layered import Layered, generate_and_check, text
from tests.engine.test_interrupts import Interrupter, drain, sweep
from tests.engine.test_layer_kinds import MODELS
from tests.test_ways_in import programs

EOS = 256
PATTERN = r"\[[a-z]{3,6}(,[0-9]{2}){2,4}\]"
GRAMMAR = StructuredOutputsParams(regex=PATTERN)
TIGHT = {"block_size": 4, "num_blocks": 14, "max_num_seqs": 6, "max_num_batched_tokens": 12}


class Steps:
    """Allows only the three tokens after the last, so a mask that is a step late shows."""

    def __init__(self, fails_in=None):
        self.last, self.count, self.fails_in = 0, 0, fails_in

    def fill_mask(self, out):
        self._check("fill_mask")
        out[:] = 0
        out[0] = sum(1 << (self.last + gap) % 30 for gap in (1, 2, 3))

    def accept(self, token_id):
        self.last, self.count = token_id, self.count + 1
        self._check("accept")

    def _check(self, place):
        if place == self.fails_in and self.count == 2:
            raise KeyError("mine")


def is_in_steps(token_ids):
    return all((b - a) % 30 in (1, 2, 3) for a, b in zip([0, *token_ids], token_ids, strict=False))


def mixed():
    kinds = [
        {"structured_outputs": GRAMMAR, "n": 2, "logprobs": 1, "max_tokens": 30},
        {"constraint": Steps(), "n": 3, "frequency_penalty": 1, "prompt_logprobs": 0},
        {"presence_penalty": 1, "max_tokens": 40, "ignore_eos": True},
        {"allowed_token_ids": [*b"ab"], "bad_words": ["aa"], "top_p": 0.9},
        {"structured_outputs": GRAMMAR, "stop": ",", "temperature": 0},
    ]
    params = [SamplingParams(seed=seed, **kind) for seed, kind in enumerate(kinds)]
    return [f"prompt number {index}" for index in range(len(kinds))], params


def generate(llm, prompts, params):
    return llm.generate(prompts, params, use_tqdm=False)


def tokens(outputs):
    return [[(each.token_ids, each.finish_reason) for each in output.outputs] for output in outputs]


def check_mixed(outputs):
    grammar, steps, free, letters, stopped = (output.outputs for output in outputs)
    assert all(re.fullmatch(PATTERN, each.text) for each in grammar)
    assert {each.finish_reason for each in grammar} == {"stop"}
    assert len({tuple(each.token_ids) for each in steps if is_in_steps(each.token_ids)}) == 3
    assert len(free[0].token_ids) == 40
    assert set(letters[0].text) == {"a", "b"}
    assert "aa" not in letters[0].text
    assert re.fullmatch(r"\[[a-z]+", stopped[0].text)


@pytest.fixture(scope="module")
def llm():
    llm = LLM("toy", device="cpu", async_scheduling=True, **TIGHT)
    yield llm
    llm.shutdown()


@pytest.fixture(scope="module")
def expected():
    alone = LLM("toy", device="cpu", max_num_seqs=1, num_blocks=8, enable_prefix_caching=False)
    outputs = generate(alone, *mixed())
    alone.shutdown()
    check_mixed(outputs)
    return tokens(outputs)


@pytest.mark.parametrize("overlaps", [False, True])
def test_batches_preemption_and_overlap_change_no_token(expected, overlaps):
    llm = LLM("toy", device="cpu", async_scheduling=overlaps, **TIGHT)
    assert tokens(generate(llm, *mixed())) == expected
    assert llm.stats().num_preemptions
    assert llm.stats().num_free_blocks == TIGHT["num_blocks"]
    llm.shutdown()
    with pytest.raises(EngineStoppedError):
        generate(llm, *mixed())


@pytest.mark.parametrize("event", ["abort", "sleep", "reset"])
def test_requests_go_on_after(llm, expected, event):
    engine, latest = llm.llm_engine, {}
    for index, request in enumerate(zip(*mixed(), strict=True)):
        engine.add_request(str(index), *request)
    for count in range(1000):
        latest |= {int(output.request_id): output for output in engine.step()}
        if count % 7 == 3 and event == "sleep":
            engine.sleep()
            engine.wake_up()
        elif count % 7 == 3 and event == "reset":
            engine.reset_prefix_cache(reset_running_requests=True)
        elif count == 6 and event == "abort":
            engine.abort_request("0")
        if not engine.has_unfinished_requests():
            break
    kept = range(event == "abort", 5)
    assert tokens(latest[index] for index in kept) == expected[kept.start :]
    assert not engine._loop._constrained


def test_only_steps_with_a_constraint_sample_apart_and_they_still_overlap(llm, monkeypatch):
    engine, events = llm.llm_engine, []

    def log(target, name):
        function = getattr(target, name)
        monkeypatch.setattr(target, name, lambda *args: (events.append(name), function(*args))[1])

    for name in ("launch", "forward", "sample"):
        log(engine._runner, name)
    log(engine._loop, "_commit")
    free = SamplingParams(max_tokens=3, ignore_eos=True)
    generate(llm, ["a", "b"], [SamplingParams(max_tokens=2, constraint=Steps()), free])
    assert " ".join(events) == "forward sample forward _commit sample launch _commit _commit"


@pytest.mark.slow
def test_an_engine_without_constraints_loads_none_of_their_code():
    program = (
        "import sys, pagedkv; pagedkv.LLM('toy', device='cpu').generate('a');"
        "assert not {'llguidance', 'pagedkv.engine.structured.constraints'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)


def test_logprobs_are_those_of_the_raw_logits(llm):
    [free], [bound] = (
        generate(llm, "a", SamplingParams(max_tokens=1, logprobs=3, allowed_token_ids=ids))
        for ids in (None, [7])
    )
    best = {token: score for token, score in free.outputs[0].logprobs[0].items() if score.rank <= 3}
    assert bound.outputs[0].token_ids == [7]
    assert bound.outputs[0].logprobs[0].items() > best.items()


@pytest.mark.parametrize(
    ("options", "token_ids", "reason"),
    [
        ({}, [*b"ab", EOS], "stop"),
        ({"min_tokens": 3}, [*b"abb", EOS], "stop"),
        ({"min_tokens": 6}, [*b"abbb", EOS, EOS, EOS], "stop"),
        ({"ignore_eos": True, "max_tokens": 5}, [*b"ab", EOS, EOS, EOS], "length"),
        ({"max_tokens": 0}, [], "length"),
    ],
)
def test_a_grammar_outranks_what_forbids_the_end(llm, options, token_ids, reason):
    grammar = StructuredOutputsParams(regex="ab{1,3}")
    params = SamplingParams(structured_outputs=grammar, logit_bias={EOS: 99}, **options)
    assert tokens(generate(llm, "a", params)) == [[(token_ids, reason)]]


@pytest.mark.parametrize(
    ("options", "words", "length"),
    [
        ({"constraint": Steps("fill_mask")}, "KeyError", 2),
        ({"constraint": Steps("accept")}, "KeyError", 2),
        ({"structured_outputs": GRAMMAR, "allowed_token_ids": [*b"[a"]}, "no token", 7),
    ],
)
def test_a_constraint_that_fails_ends_its_request_alone(llm, expected, options, words, length):
    prompts, params = mixed()
    failed, *others = generate(llm, ["a", *prompts], [SamplingParams(n=2, **options), *params])
    assert tokens(others) == expected
    assert {each.error for each in others} == {None}
    assert isinstance(failed.error, ConstraintError)
    assert words in str(failed.error)
    assert {each.finish_reason for each in failed.outputs} == {"error"}
    assert max(len(each.token_ids) for each in failed.outputs) == length
    assert llm.stats().num_free_blocks == TIGHT["num_blocks"]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"structured_outputs": StructuredOutputsParams(regex="(")}, GrammarError),
        ({"allowed_token_ids": []}, InvalidArgumentError),
        ({"allowed_token_ids": [257]}, InvalidArgumentError),
        ({"bad_words": [""]}, InvalidArgumentError),
        ({"constraint": 7}, InvalidArgumentError),
    ],
)
def test_a_bad_one_is_refused_before_anything_runs(llm, options, error):
    with pytest.raises(error, match=rf"prompts\[1\]: .*{next(iter(options))}"):
        generate(llm, ["a", "b"], [SamplingParams(), SamplingParams(**options)])
    assert not llm.llm_engine.has_unfinished_requests()


@pytest.mark.slow
def test_ctrl_c_at_any_line_leaves_no_wrong_token_and_no_request_unended(llm, monkeypatch):
    monkeypatch.setattr(Interrupter, "books", ("loop.py", "masking.py"))
    engine, reasons = llm.llm_engine, set()
    for interrupter in sweep():
        for name, place in [("good", None), ("bad", "fill_mask")]:
            options = {"max_tokens": 3, "output_kind": RequestOutputKind.FINAL_ONLY}
            engine.add_request(name, "a", SamplingParams(constraint=Steps(place), **options))
        outputs = drain(engine, interrupter)
        assert len(outputs) == 2
        assert all(is_in_steps(output.outputs[0].token_ids) for output in outputs)
        reasons |= {output.outputs[0].finish_reason for output in outputs}
    assert reasons == {"length", "error", "abort"}


def test_with_every_kind_of_layer_and_the_host_tier():
    model = Layered(*MODELS["everything"])
    llm, options = start(model, num_blocks=60, **HOST), {"constraint": Steps(), "n": 2}
    [first] = generate_and_check(llm, model, [text(21)], **options)
    churn(llm)
    [second] = generate_and_check(llm, model, [text(21)], **options)
    assert second.num_host_cached_tokens
    assert tokens([first]) == tokens([second])
    assert all(is_in_steps(each.token_ids) for each in first.outputs)


@pytest.mark.parametrize("route", ["transformers", "fp8", "sampled"])
def test_with_other_models_and_ways_to_attend(route):
    model, options = {
        "transformers": (tiny_model("granite") if route == "transformers" else None, {}),
        "fp8": ("toy", {"kv_cache_dtype": "fp8"}),
        "sampled": ("toy", {"sampled_attention": SampledAttention(min_length=8)}),
    }[route]
    llm = LLM(model, device="cpu", async_scheduling=True, **TIGHT, **options)
    [output] = generate(llm, [text(9)], SamplingParams(n=3, constraint=Steps(), ignore_eos=True))
    assert [len(each.token_ids) for each in output.outputs] == [16] * 3
    assert all(is_in_steps(each.token_ids) for each in output.outputs)


def test_the_async_engine_compiles_first_and_passes_errors_on():
    engine = AsyncLLMEngine("toy", device="cpu", max_queue_size=1, **TIGHT)

    async def deltas(**options):
        params = SamplingParams(output_kind=RequestOutputKind.DELTA, max_tokens=30, **options)
        with await engine.submit({"id": "a"}, params) as stream:
            while engine._worker._tickets:  # so that they are merged
                await asyncio.sleep(0.002)
            return [output async for output in stream]

    with pytest.raises(GrammarError):
        asyncio.run(deltas(structured_outputs=StructuredOutputsParams(regex="(")))
    outputs = asyncio.run(deltas(structured_outputs=GRAMMAR))
    assert re.fullmatch(PATTERN, "".join(each.outputs[0].text for each in outputs))
    assert isinstance(asyncio.run(deltas(constraint=Steps("accept")))[-1].error, ConstraintError)
    engine.shutdown()


def test_chat_gives_the_parsed_message():
    llm = LLM("toy", device="cpu")
    answer = StructuredOutputsParams(choice=["yes", "no"])
    params = [SamplingParams(max_tokens=200, structured_outputs=each) for each in (None, answer)]
    named = {"type": "function", "function": {"name": "now"}}
    options = {"tools": TOOLS, "parallel_tool_calls": False, "use_tqdm": False}
    [[called]] = (
        each.outputs for each in llm.chat(QUESTION, params[0], tool_choice=named, **options)
    )
    [call] = called.message["tool_calls"]
    assert (call["function"]["name"], called.finish_reason) == ("now", "tool_calls")
    assert isinstance(json.loads(call["function"]["arguments"]), dict)

    plain, parsed = (llm.chat(QUESTION, params[1], parse=p, use_tqdm=False) for p in (False, True))
    assert (plain[0].outputs[0].text in answer.choice, plain[0].outputs[0].message) == (True, None)
    assert parsed[0].outputs[0].message["content"] in answer.choice
    framed = StructuredOutputsParams(regex="a", frame="start: @answer")
    with pytest.raises(InvalidArgumentError, match="frame"):
        llm.chat(QUESTION, SamplingParams(structured_outputs=framed), parse=True)
    llm.shutdown()


def test_a_parsed_chat_refuses_what_it_would_get_wrong(llm):
    with pytest.raises(InvalidArgumentError, match="detokenize"):  # its calls would be lost
        llm.chat(QUESTION, SamplingParams(detokenize=False), parse=True)
    with pytest.raises(InvalidArgumentError, match="parallel_tool_calls"):
        llm.chat(QUESTION, parallel_tool_calls="false")


@pytest.mark.slow
def test_the_programs_in_the_docs_run():
    for program in programs("structured-output.md") + programs("tools.md"):
        exec(program, {})


@pytest.mark.slow
def test_the_benchmark_runs(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["structured", "--model", "tiny", "--scale", "0.02"])
    assert structured.main() == 0
    assert capsys.readouterr().out.count("tokens/s") == len(structured.SCHEMAS)


@pytest.mark.gpu
@pytest.mark.parametrize("enforce_eager", [False, True])
def test_on_the_gpu_nothing_syncs_and_the_tokens_are_the_cpus(enforce_eager):
    """Without a grammar, so that it needs no llguidance."""
    prompts, params = (each[1:4] for each in mixed())
    right = tokens(generate(LLM("toy", device="cpu", **TIGHT), prompts, params))
    llm = LLM("toy", enforce_eager=enforce_eager, **TIGHT | {"block_size": 16, "num_blocks": 6})
    assert tokens(generate(llm, prompts, params)) == right
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert tokens(generate(llm, prompts, params)) == right
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert llm.stats().num_preemptions
