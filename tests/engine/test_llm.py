"""`LLM` and `LLMEngine` as a user meets them, on the toy model."""

import concurrent.futures
import functools
import itertools
import sys

import numpy as np
import pytest
import torch
from tokenizers import processors

import pagedkv
from pagedkv import LLM, LLMEngine, SamplingParams
from pagedkv.engine.model import load_model, toy
from pagedkv.errors import EngineStoppedError, InvalidArgumentError
from tests.engine.model.dense import dense_logits

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
SMALL = {"block_size": 4, "num_blocks": 16, "max_num_seqs": 4, "max_num_batched_tokens": 8}
HELLO = [{"role": "user", "content": "Hi"}]
WITH_TOOLS = "{{ tools[0].name }} {{ messages[0].content }}"


def make(model="toy", **options):
    return LLM(model, **({"device": "cpu", "max_model_len": 100} | SMALL | options))


def generate(llm, prompts, params=GREEDY):
    return llm.generate(prompts, params, use_tqdm=False)


def tokens(outputs):
    return [output.outputs[0].token_ids for output in outputs]


def drain(engine):
    latest = {}
    while engine.has_unfinished_requests():
        latest.update((output.request_id, output) for output in engine.step())
    return latest


def assert_idle(llm):
    stats = llm.stats()
    assert (stats.num_running, stats.num_waiting) == (0, 0)
    assert stats.num_free_blocks == stats.num_blocks
    assert not llm.llm_engine.has_unfinished_requests()


@pytest.fixture(scope="module")
def llm():
    return make()


def test_every_form_of_prompt_gives_the_same_tokens(llm):
    ids = list(b"hello")
    forms = [ids, tuple(ids), np.array(ids), torch.tensor(ids), {"prompt_token_ids": ids}]
    expected = tokens(generate(llm, "hello"))
    for form in [{"prompt": "hello"}, *forms]:
        assert tokens(generate(llm, form)) == expected
    assert tokens(generate(llm, iter(forms))) == expected * len(forms)
    assert generate(llm, []) == []


def test_outputs_come_in_the_order_of_the_prompts(llm):
    params = [SamplingParams(max_tokens=count, ignore_eos=True) for count in (9, 1, 4)]
    outputs = generate(llm, ["long", "short", "middle"], params)
    assert [output.prompt for output in outputs] == ["long", "short", "middle"]
    assert list(map(len, tokens(outputs))) == [9, 1, 4]


def test_the_longest_output_starts_first(monkeypatch):
    llm, steps = make(max_num_seqs=2), []
    step = llm.llm_engine.step
    monkeypatch.setattr(llm.llm_engine, "step", lambda: steps.append(None) or step())
    generate(llm, list("abc"), [SamplingParams(max_tokens=n, ignore_eos=True) for n in (4, 4, 8)])
    assert len(steps) == 8


def test_logprobs_equal_a_dense_run_even_in_chunks_and_with_the_prefix_cached(llm):
    prompt = list(b"a prompt of several chunks")
    generate(llm, prompt)
    params = SamplingParams(max_tokens=5, ignore_eos=True, logprobs=3, prompt_logprobs=2)
    [output] = generate(llm, prompt, params)
    ids = prompt + output.outputs[0].token_ids
    expected = dense_logits(load_model("toy", device="cpu"), torch.tensor(ids)).log_softmax(1)
    assert output.prompt_logprobs[0] is None
    entries = output.prompt_logprobs[1:] + output.outputs[0].logprobs
    for entry, token, line in zip(entries, ids[1:], expected[:-1], strict=True):
        assert {token, *line.topk(2).indices.tolist()} <= entry.keys()
        for token_id, logprob in entry.items():
            assert logprob.logprob == pytest.approx(line[token_id].item(), abs=1e-4)


def test_prefix_hits_follow_salt_and_reset():
    llm, prompt = make(), "sixteen bytes..."

    def hits(prompt):
        [output] = generate(llm, prompt)
        assert tokens([output]) == tokens(first)
        return output.num_cached_tokens

    first = generate(llm, prompt)
    assert hits(prompt) == 12  # the last token is always computed
    assert hits({"prompt": prompt, "cache_salt": "other"}) == 0
    llm.reset_prefix_cache()
    assert hits(prompt) == 0


def test_prompts_that_arrive_together_compute_their_prefix_once():
    llm = make(async_scheduling=True, max_num_batched_tokens=64)
    outputs = generate(llm, ["sixteen bytes..." + end for end in "abc"])
    assert [output.num_cached_tokens for output in outputs] == [0, 16, 16]


def test_n_above_max_num_seqs_runs_in_waves(llm):
    params = SamplingParams(n=11, seed=1, max_tokens=4, ignore_eos=True)
    [waves], [at_once] = (
        generate(engine, "hello", params)
        for engine in (llm, make(max_num_seqs=16, max_num_batched_tokens=16, num_blocks=64))
    )
    assert waves.outputs == at_once.outputs
    assert len({tuple(part.token_ids) for part in waves.outputs}) == 11


def test_unseeded_requests_differ_and_follow_the_engines_seed():
    runs = [tokens(generate(make(seed=seed), ["a", "a"], None)) for seed in (1, 1, 2)]
    assert runs[0] == runs[1] != runs[2]
    assert runs[0][0] != runs[0][1]


@pytest.mark.parametrize(("options", "length"), [({"max_model_len": 20}, 20), ({}, 65)])
def test_a_lone_request_ends_at_the_models_limit_or_the_pools(options, length):
    params = SamplingParams(max_tokens=None, ignore_eos=True)
    [output] = generate(make(async_scheduling=True, **options), "hello", params)
    assert output.outputs[0].finish_reason == "length"
    assert 5 + len(output.outputs[0].token_ids) == length


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ("", GREEDY, "empty"),
        ([], GREEDY, "empty"),
        (None, GREEDY, "None"),
        (b"bytes", GREEDY, "bytes"),
        ("\ud800", GREEDY, "surrogate"),
        ([1, -1], GREEDY, "position 1 holds -1"),
        ([257], GREEDY, "position 0 holds 257"),
        ([1.5], GREEDY, "float"),
        ([True], GREEDY, "bool"),
        ("x" * 100, GREEDY, "max_model_len"),
        ("x" * 65, GREEDY, "num_blocks"),
        ({"text": "a"}, GREEDY, "'text'"),
        ({"prompt": "a", "cache_salt": 1}, GREEDY, "cache_salt"),
        ({"prompt": "a", "starts_message": 1}, GREEDY, "starts_message"),
        ("a", {"temperature": 0}, "sampling_params"),
        ("a", SamplingParams(stop_token_ids=[257]), "stop_token_ids"),
        ("a", SamplingParams(logprobs=21), "max_logprobs"),
    ],
)
def test_a_bad_prompt_is_named_before_any_runs(llm, prompt, params, message):
    before = llm.stats()
    with pytest.raises(InvalidArgumentError, match=rf"prompts\[1\].*{message}"):
        generate(llm, ["good", prompt], [GREEDY, params])
    assert llm.stats() == before


def test_params_must_be_one_or_one_for_each_prompt(llm):
    with pytest.raises(InvalidArgumentError, match="sampling_params has 1"):
        generate(llm, ["a", "b"], [GREEDY])


def test_refused_calls_leave_a_running_request_alone(llm):
    expected, engine = tokens(generate(llm, "hello")), llm.llm_engine
    request = engine.make_request("live", "hello", GREEDY)
    engine.submit(request)
    engine.step()
    for call, message in [
        (lambda: engine.add_request("live", "other", GREEDY), "unfinished request"),
        (lambda: engine.add_request(7, "other", GREEDY), "request_id"),
        (lambda: engine.add_request("new", [-1], GREEDY), "token ids"),
        (lambda: engine.add_request("new", "a", GREEDY, priority="high"), "priority"),
        (lambda: engine.abort_request(["live", None]), "request_id"),
        (lambda: engine.submit(request), "fresh"),
        (lambda: generate(llm, "a"), "llm_engine"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            call()
    assert tokens(drain(engine).values()) == expected


@pytest.mark.parametrize(
    "option",
    [
        {"tensor_parallel_size": 0},
        {"block_size": 0},
        {"num_blocks": 1.5},
        {"max_num_seqs": True},
        {"max_model_len": 4096},
        {"gpu_memory_utilization": float("nan")},
        {"kv_cache_memory_bytes": 10, "num_blocks": None},
        {"kv_cache_memory_bytes": 2**20},
        {"kv_cache_memory_bytes": 2**41, "num_blocks": None},
        {"kv_cache_memory_bytes": 2**62, "num_blocks": None},
        {"num_blocks": 2**31 - 1},
        {"kv_cache_dtype": "int4"},
        {"attention_backend": "magic"},
        {"device": "tpu"},
        {"dtype": "int8"},
        {"enforce_eager": "yes"},
        {"share_prefixes": 1},
        {"sampled_attention": "prop"},
        {"seed": -1},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(option):
    with pytest.raises(InvalidArgumentError, match=next(iter(option))):
        make(**option)


def test_an_aborted_id_can_be_used_again_while_its_steps_are_in_flight():
    llm = make(async_scheduling=True)
    expected, engine = tokens(generate(llm, "second")), llm.llm_engine
    engine.add_request("id", "first", GREEDY)
    engine.step()
    engine.abort_request("id")
    engine.abort_request(["id", "unknown"])
    assert_idle(llm)
    engine.add_request("id", "second", GREEDY)
    assert tokens(drain(engine).values()) == expected


def test_a_lower_priority_runs_first():
    engine = make(max_num_seqs=1).llm_engine
    for priority in (1, -1, 0):
        engine.add_request(str(priority), "a", GREEDY, priority=priority)
    assert list(drain(engine)) == ["-1", "0", "1"]


def test_generate_takes_a_priority_for_each_prompt():
    outputs = make(max_num_seqs=1).generate(list("abc"), GREEDY, priority=[1, 2, 0], use_tqdm=False)
    outputs.sort(key=lambda output: output.first_token_time)
    assert [output.prompt for output in outputs] == list("cab")


def test_bad_and_unsupported_keywords_are_refused_by_name(llm):
    for call, name, value in [
        (functools.partial(llm.generate, "a"), "priority", [0, 1]),
        (functools.partial(llm.generate, "a"), "priority", ["high"]),
        (functools.partial(llm.generate, "a"), "lora_request", "x"),
        (functools.partial(llm.chat, HELLO), "mm_processor_kwargs", {"size": 1}),
        (functools.partial(llm.chat, HELLO), "add_generation_prompt", "no"),
        (functools.partial(llm.chat, HELLO), "tools", "search"),
        (functools.partial(llm.llm_engine.add_request, "id", "a", GREEDY), "lora_request", "x"),
    ]:
        with pytest.raises(InvalidArgumentError, match=name):
            call(**{name: value})
    assert_idle(llm)


def test_logprobs_of_the_whole_vocabulary():
    params = SamplingParams(max_tokens=1, logprobs=-1, prompt_logprobs=-1)
    [output] = generate(make(max_logprobs=-1), "ab", params)
    assert len(output.prompt_logprobs[1]) == len(output.outputs[0].logprobs[0]) == 257


def interrupt_at(line_count):
    """A tracer that raises as Ctrl-C would, at that line of the loop or of its bookkeeping."""
    lines, books = itertools.count(), ("llm_engine.py", "loop.py", "scheduler.py", "outputs.py")

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(books):
            return None
        if event == "line" and next(lines) == line_count:
            raise KeyboardInterrupt
        return trace

    return trace


def test_ctrl_c_anywhere_in_generate_leaves_the_engine_usable():
    llm, prompts = make(async_scheduling=True), ["a longer prompt", "b"]
    params = SamplingParams(temperature=0, max_tokens=2)
    expected, tracer = tokens(generate(llm, prompts, params)), sys.gettrace()
    for line_count in itertools.count(step=7):
        sys.settrace(interrupt_at(line_count))
        try:
            outputs = generate(llm, prompts, params)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(tracer)
        assert_idle(llm)
        assert tokens(generate(llm, prompts, params)) == expected
    assert line_count > 300
    assert tokens(outputs) == expected


def test_requests_go_on_after_a_step_has_failed(monkeypatch):
    llm = make(async_scheduling=True)
    params = SamplingParams(seed=1, max_tokens=8, ignore_eos=True, frequency_penalty=2)
    expected, engine = tokens(generate(llm, "hello", params)), llm.llm_engine
    engine.add_request("id", "hello", params)
    engine.step()
    engine.step()
    with monkeypatch.context() as patch:
        patch.setattr(engine._runner._model, "compute_logits", lambda hidden: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            engine.step()
    assert tokens(drain(engine).values()) == expected


def test_other_threads_can_make_requests_while_steps_run(llm):
    prompts, engine = [f"prompt {index}" for index in range(8)], llm.llm_engine
    expected, latest = tokens(generate(llm, prompts)), {}
    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        for request in threads.map(lambda text: engine.make_request(text, text, GREEDY), prompts):
            engine.submit(request)
            latest.update((output.request_id, output) for output in engine.step())
    latest.update(drain(engine))
    assert tokens(latest[prompt] for prompt in prompts) == expected


def test_a_chat_template_that_writes_bos_gives_one_bos():
    tokenizer = toy.make_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="^ $A", special_tokens=[("^", ord("^"))]
    )
    tokenizer.chat_template = "^{{ messages[0].content }}{{ suffix }}"
    llm = make(tokenizer=tokenizer)
    assert generate(llm, "Hi")[0].prompt_token_ids == list(b"^Hi")
    outputs = llm.chat([HELLO, HELLO], use_tqdm=False, chat_template_kwargs={"suffix": "!"})
    assert [output.prompt_token_ids for output in outputs] == [list(b"^Hi!")] * 2


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("Hi", {"add_generation_prompt": False}, "user: Hi\n"),
        ("Hi", {"continue_final_message": True}, "user: Hi"),
        ("Hi", {"chat_template": WITH_TOOLS, "tools": [{"name": "add"}]}, "add Hi"),
        ([{"type": "text", "text": text} for text in "ab"], {}, "user: a\nb\nassistant: "),
    ],
)
def test_chat_takes_the_forms_that_vllm_takes(llm, content, options, expected):
    [output] = llm.chat([{"role": "user", "content": content}], GREEDY, use_tqdm=False, **options)
    assert output.prompt == expected


@pytest.mark.parametrize(
    "messages",
    [
        *("Hi", [], [[]], ["Hi"], [{"role": "user"}], [HELLO, None]),
        *([{"role": "user", "content": [part]}] for part in ({"type": "image_url"}, {}, "Hi")),
    ],
)
def test_bad_messages_are_refused(llm, messages):
    with pytest.raises(InvalidArgumentError, match="messages"):
        llm.chat(messages)


class OwnModel:
    """One attention layer, with no rotary positions and no tokenizer."""

    num_layers, num_heads, num_kv_heads, head_dim, vocab_size, max_model_len = 1, 2, 2, 16, 50, 100

    def __init__(self, **options):
        self.options = options
        self.table = torch.randn(150, 3, 2, 16, generator=torch.Generator().manual_seed(0))

    def forward(self, token_ids, positions, attend):
        q, k, v = (self.table[token_ids] + self.table[50 + positions]).unbind(1)
        return attend(0, q, k, v, **self.options).flatten(1)

    def compute_logits(self, hidden):
        return hidden @ self.table[:50, 0].flatten(1).T


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_a_users_model_gets_its_attend_options(backend, device):
    def dense(layer, q, k, v, *, scale, window, soft_cap):
        scores = soft_cap * torch.tanh(torch.einsum("qhd,khd->hqk", q, k) * scale / soft_cap)
        hidden = ~torch.ones(len(q), len(q), dtype=torch.bool).tril().triu(1 - window)
        return torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(2), v)

    model, ids = OwnModel(scale=0.3, window=4, soft_cap=2.0), list(range(11))
    for _ in range(6):
        hidden = model.forward(torch.tensor(ids), torch.arange(len(ids)), dense)
        ids.append(model.compute_logits(hidden)[-1].argmax().item())
    model.table = model.table.to(device)
    [output] = generate(make(model, device=device, attention_backend=backend), ids[:11])
    assert (output.outputs[0].token_ids, output.outputs[0].text) == (ids[11:], "")


def test_a_users_model_is_told_what_is_not_supported():
    with pytest.raises(InvalidArgumentError, match="'alibi'"):
        make(OwnModel(alibi=True))
    llm = make(model := OwnModel())
    with pytest.raises(InvalidArgumentError, match="no tokenizer"):
        generate(llm, "text")
    model.options = {"alibi": True}
    with pytest.raises(InvalidArgumentError, match="'alibi'"):
        generate(llm, [1, 2])
    assert_idle(llm)


def test_an_fp8_pool_holds_twice_the_tokens_and_stays_close():
    options = {"dtype": "bfloat16", "num_blocks": None, "kv_cache_memory_bytes": 2**16}
    exact, fp8 = (make(kv_cache_dtype=name, **options) for name in ("auto", "fp8"))
    assert fp8.stats().num_blocks == 2 * exact.stats().num_blocks
    scores = []
    for llm in (exact, fp8):
        [output] = generate(llm, "a prompt to be scored", SamplingParams(prompt_logprobs=0))
        scores.append([next(iter(entry.values())).logprob for entry in output.prompt_logprobs[1:]])
    assert scores[1] != scores[0]
    assert scores[1] == pytest.approx(scores[0], abs=0.2)


def test_shutdown_drops_requests_and_refuses_more():
    engine = LLMEngine("toy", device="cpu", **SMALL)
    engine.add_request("id", "hello", GREEDY)
    engine.step()
    engine.shutdown()
    engine.shutdown()
    assert not engine.has_unfinished_requests()
    for call in (engine.step, lambda: engine.add_request("id", "hello", GREEDY)):
        with pytest.raises(EngineStoppedError):
            call()


def test_the_hosts_torch_state_is_left_alone(llm):
    expected, random_state = tokens(generate(llm, "hello")), torch.get_rng_state()
    with torch.inference_mode():
        fresh = make()
    assert tokens(generate(fresh, "hello")) == expected
    assert torch.is_grad_enabled()
    assert torch.equal(torch.get_rng_state(), random_state)


def test_every_export_resolves():
    assert all(getattr(pagedkv, name).__name__ == name for name in pagedkv.__all__)
    assert not hasattr(pagedkv, "missing")
