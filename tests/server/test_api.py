"""OpenAI's own client, against a real server, gets what `LLM` gives."""

import collections
import json

import pytest

from pagedkv import LLM, SamplingParams
from tests.engine.gated import SMALL
from tests.server.live import IGNORE_DEPRECATED, serve

pytestmark = IGNORE_DEPRECATED

HELLO = [{"role": "user", "content": "Héllo 🚀"}]
OPTIONS = [
    {"temperature": 0},
    {"seed": 1, "n": 3, "top_p": 0.9},
    {"seed": 2, "n": 2, "stop": ["e", "\ufffd\ufffd\ufffd"], "frequency_penalty": 1.0},
    {"seed": 3, "logit_bias": {0xC3: 9, 0xA9: 9, 0xC2: 9, 0x85: 9}},  # two-byte characters
]


@pytest.fixture(scope="module")
def live(way):
    with serve("toy") as live:
        yield live


@pytest.fixture(scope="module")
def llm():
    return LLM("toy", device="cpu", **SMALL)


def expect(llm, prompts, **options):
    outputs = llm.generate(prompts, SamplingParams(**options), use_tqdm=False)
    return [completion for output in outputs for completion in output.outputs]


def join(chunks, text_of):
    """Each choice's text and finish reason, from a stream."""
    texts, reasons = collections.defaultdict(str), {}
    for chunk in chunks:
        for choice in chunk.choices:
            assert choice.index not in reasons
            texts[choice.index] += text_of(choice)
            if choice.finish_reason:
                reasons[choice.index] = choice.finish_reason
    return [(texts[index], reasons[index]) for index in range(len(texts))]


def check_valid(reply):
    """The client builds its objects without checking them against its schema."""
    type(reply).model_validate(reply.to_dict())


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("prompt", ["Héllo", [72, 105], ["one", "two"], [[1, 2], [3]]])
def test_completions_are_the_same_streamed_unstreamed_and_from_llm(live, llm, prompt, options):
    wanted = expect(llm, prompt, max_tokens=12, **options)
    request = {"model": "toy", "prompt": prompt, "max_tokens": 12, **options}
    whole = live.client.completions.create(**request)
    chunks = live.client.completions.create(**request, stream=True)

    check_valid(whole)
    expected = [(each.text, each.finish_reason) for each in wanted]
    assert [(each.text, each.finish_reason) for each in whole.choices] == expected
    assert [each.index for each in whole.choices] == list(range(len(wanted)))
    assert join(chunks, lambda choice: choice.text) == expected
    assert whole.usage.completion_tokens == sum(len(each.token_ids) for each in wanted)


@pytest.mark.parametrize("options", OPTIONS)
def test_chat_is_the_same_streamed_unstreamed_and_from_llm(live, llm, options):
    [wanted] = llm.chat(HELLO, SamplingParams(max_tokens=12, **options), use_tqdm=False)
    request = {"model": "toy", "messages": HELLO, "max_completion_tokens": 12, **options}
    whole = live.client.chat.completions.create(**request)
    usage = {"include_usage": True}
    chunks = list(live.client.chat.completions.create(**request, stream=True, stream_options=usage))

    for reply in (whole, *chunks):
        check_valid(reply)
    expected = [(each.text, each.finish_reason) for each in wanted.outputs]
    assert [(each.message.content, each.finish_reason) for each in whole.choices] == expected
    assert join(chunks, lambda choice: choice.delta.content) == expected
    assert sum(chunk.choices[0].delta.role == "assistant" for chunk in chunks[:-1]) == len(expected)
    assert [chunk.usage is None for chunk in chunks] == [True] * (len(chunks) - 1) + [False]
    assert chunks[-1].choices == []
    assert chunks[-1].usage.total_tokens == whole.usage.total_tokens
    assert whole.usage.prompt_tokens == len(wanted.prompt_token_ids)


def test_chat_logprobs_spell_the_text_in_bytes(live, llm):
    options = {"max_tokens": 12, **OPTIONS[3]}
    [wanted] = llm.chat(HELLO, SamplingParams(logprobs=2, **options), use_tqdm=False)[0].outputs
    request = {"model": "toy", "messages": HELLO, "logprobs": True, "top_logprobs": 2, **options}
    whole = live.client.chat.completions.create(**request)
    with live.client.chat.completions.stream(**request | {"max_tokens": 12}) as stream:
        streamed = [e for event in stream if event.type == "chunk" for e in entries(event.chunk)]

    check_valid(whole)
    for content in (entries(whole), streamed):
        assert [entry.bytes for entry in content] == [[token] for token in wanted.token_ids]
        assert "bytes:\\xc3" in [entry.token for entry in content]
        for entry, token, scores in zip(content, wanted.token_ids, wanted.logprobs, strict=True):
            best = sorted((each.logprob for each in scores.values()), reverse=True)[:2]
            assert entry.logprob == pytest.approx(scores[token].logprob, abs=1e-4)
            assert [top.logprob for top in entry.top_logprobs] == pytest.approx(best, abs=1e-4)


def test_each_streamed_choice_begins_with_only_its_role(live):
    request = {"model": "toy", "messages": HELLO, "n": 3, "max_tokens": 4, "logprobs": True}
    request |= {"logit_bias": {65: 100}}
    chunks = list(live.client.chat.completions.create(**request, stream=True))
    for index, chunk in enumerate(chunks[:3]):
        [choice] = chunk.choices
        assert (choice.index, entries(chunk), choice.finish_reason) == (index, [], None)
        assert choice.delta.to_dict() == {"role": "assistant", "content": ""}

    with live.client.chat.completions.stream(**request) as stream:
        choices = stream.until_done().current_completion_snapshot.choices
    assert [[entry.token for entry in each.logprobs.content] for each in choices] == [["A"] * 4] * 3


def test_a_prompt_that_fills_the_context_can_be_scored(live):
    reply = live.client.completions.create(
        model="toy", prompt="a" * 2048, echo=True, max_tokens=0, logprobs=0
    )
    assert reply.choices[0].logprobs.text_offset == list(range(2048))


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_fills_the_context_can_be_echoed(live, stream):
    request = {"model": "toy", "prompt": "a" * 2048, "echo": True, "max_tokens": 0, "n": 2}
    reply = live.client.completions.create(**request, stream=stream)
    choices = [each for chunk in (reply if stream else [reply]) for each in chunk.choices]
    got = [(each.index, each.text, each.logprobs, each.finish_reason) for each in choices]
    assert got == [(index, "a" * 2048, None, "length") for index in range(2)]


def entries(reply):
    return reply.choices[0].logprobs.content


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_scores_the_prompt(live, llm, max_tokens, stream):
    options = {"n": 2, "temperature": 0, "logprobs": 1, "logit_bias": {65: 100}}
    params = SamplingParams(max_tokens=3, prompt_logprobs=1, **options)
    [wanted] = llm.generate("aé!", params, use_tqdm=False)
    tokens = wanted.prompt_token_ids + [65] * max_tokens
    scores = (wanted.prompt_logprobs + wanted.outputs[0].logprobs)[: len(tokens)]

    reply = live.client.completions.create(
        model="toy", prompt=tokens[:4], echo=True, max_tokens=max_tokens, stream=stream, **options
    )
    chunks = list(reply) if stream else [reply]
    assert join(chunks, lambda choice: choice.text) == [("aé!" + "A" * max_tokens, "length")] * 2
    assert stream or reply.usage.completion_tokens == 2 * max_tokens
    got = collections.defaultdict(list)
    for choice in (each for chunk in chunks for each in chunk.choices if each.index == 1):
        for name, values in choice.logprobs.to_dict().items():
            got[name] += values
    assert got["tokens"] == ["a", "bytes:\\xc3", "bytes:\\xa9", "!"] + ["A"] * max_tokens
    assert got["text_offset"] == [0, 1, 1, 2, 3, 4, 5][: len(tokens)]
    assert (got["token_logprobs"][0], got["top_logprobs"][0]) == (None, None)
    values = [entry[token].logprob for token, entry in zip(tokens[1:], scores[1:], strict=True)]
    assert got["token_logprobs"][1:] == pytest.approx(values, abs=1e-4)
    assert [len(top) for top in got["top_logprobs"][1:]] == [len(entry) for entry in scores[1:]]


def test_usage_counts_cached_tokens_under_each_salt(live):
    def cached(salt):
        reply = live.client.completions.create(
            model="toy", prompt="x" * 40, max_tokens=1, extra_body={"cache_salt": salt}
        )
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached(salt) for salt in ["a", "a", "b", None, "b"]] == [0, 32, 0, 0, 32]


def test_messages_reach_the_template_as_plain_text(live):
    def rendered(messages, **extra):
        extra_body = {"return_token_ids": True, **extra}
        reply = live.client.chat.completions.create(
            model="toy", messages=messages, max_tokens=1, extra_body=extra_body
        )
        return bytes(reply.choices[0].prompt_token_ids).decode()

    parts = [{"type": "text", "text": "{{ one }}"}, {"type": "text", "text": "two"}]
    earlier = {"role": "assistant", "content": "So", "refusal": None, "tool_calls": []}
    messages = [{"role": "developer", "content": "Be"}, {"role": "user", "content": parts}, earlier]
    text = "system: Be\nuser: {{ one }}\ntwo\nassistant: So"
    assert rendered(messages, chat_template_kwargs={"thinking": False}) == text + "\nassistant: "
    assert rendered(messages, add_generation_prompt=False) == text + "\n"
    assert rendered(messages, continue_final_message=True) == text


def test_a_conversation_has_the_tokens_that_llm_chat_gives_it(live, llm):
    messages = [*HELLO, {"role": "assistant", "content": None}]
    messages += [{"role": "tool", "content": "7", "tool_call_id": "a"}]
    messages += [{"role": "assistant", "content": None, "refusal": "No"}, *HELLO]
    body = {"messages": messages, "max_tokens": 1, "return_token_ids": True}
    [choice] = json.loads(live.fetch("/v1/chat/completions", body)[1])["choices"]
    [wanted] = llm.chat(messages, SamplingParams(max_tokens=1), use_tqdm=False)
    assert choice["prompt_token_ids"] == wanted.prompt_token_ids
    assert "assistant: \ntool: 7\nassistant: No\n" in wanted.prompt


def test_hints_are_ignored(live):
    hints = {
        "prompt_cache_retention": "24h",
        "service_tier": "flex",
        "prediction": {"type": "content", "content": "a"},
    }
    request = {"model": "toy", "messages": HELLO, "max_tokens": 4, "seed": 0}
    hinted = live.client.chat.completions.create(**request, extra_body=hints)
    assert hinted.choices == live.client.chat.completions.create(**request).choices


@pytest.mark.parametrize(
    "fields",
    [
        {"echo": False, "annotations": [], "tool_calls": []},
        {"length_penalty": 1.0, "early_stopping": False, "bad_words": []},
        {"spaces_between_special_tokens": True},
        {"n": 2, "best_of": 2},
    ],
)
def test_defaults_that_vllms_clients_send_change_nothing(live, fields):
    request = {"model": "toy", "messages": HELLO, "max_tokens": 4, "seed": 0}
    plain = live.client.chat.completions.create(**request, n=fields.get("n"))
    assert (
        live.client.chat.completions.create(**request, extra_body=fields).choices == plain.choices
    )


def test_fields_that_ask_for_nothing_are_accepted(live):
    unused = {"user": "u", "best_of": 1, "suffix": None, "tools": [], "anything": None}
    body = {"prompt": "a", "max_tokens": None, "ignore_eos": True, "stream_options": None}
    status, text = live.fetch("/v1/completions", body | unused)
    assert (status, json.loads(text)["usage"]["completion_tokens"]) == (200, 16)


def test_events_are_ascii_and_can_carry_usage_throughout(live):
    usage = {"include_usage": True, "continuous_usage_stats": True}
    body = {"prompt": "a", "stream": True, "stream_options": usage, "return_token_ids": True}
    status, text = live.fetch("/v1/completions", body | OPTIONS[3])
    *events, last, done, rest = text.split("\n\n")
    assert (status, text.isascii(), done, rest) == (200, True, "data: [DONE]", "")
    count = 0
    for chunk in (json.loads(event.removeprefix("data: ")) for event in events):
        count += len(chunk["choices"][0]["token_ids"])
        assert chunk["usage"]["completion_tokens"] == count
    assert json.loads(last.removeprefix("data: "))["usage"]["completion_tokens"] == count == 16


def test_models_and_health(live):
    [model] = live.client.models.list()
    check_valid(model)
    assert (model.id, model.max_model_len) == ("toy", 2048)
    assert live.client.models.retrieve("toy") == model
    assert live.fetch("/health")[0] == 200


@pytest.mark.parametrize("stream", [False, True])
def test_metrics_count_a_request(live, stream):
    before = live.metrics()
    body = {"prompt": "Hello", "n": 2, "max_tokens": 3, "ignore_eos": True, "stream": stream}
    live.fetch("/v1/completions", body)
    after = live.metrics()
    for name, growth in {
        "prompt_tokens_total": 5,
        "generation_tokens_total": 6,
        "request_prompt_tokens_sum": 5,
        "request_generation_tokens_sum": 6,
        "time_to_first_token_seconds_count": 1,
        "request_time_per_output_token_seconds_count": 1,
        "e2e_request_latency_seconds_count": 1,
    }.items():
        assert after[name, "toy"] - before[name, "toy"] == growth, name
    first, gap, whole = (
        after[f"{name}_seconds_sum", "toy"] - before[f"{name}_seconds_sum", "toy"]
        for name in ("time_to_first_token", "request_time_per_output_token", "e2e_request_latency")
    )
    assert min(first, gap) > 0
    assert first + 2 * gap == pytest.approx(whole)
    success = ("request_success_total", "length", "toy")
    assert after[success] - before.get(success, 0) == 2
    assert after["kv_cache_usage_perc", "toy"] == after["num_requests_running", "toy"] == 0


IMAGE = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
CALL = {"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}}
TOOLS = [{"type": "function", "function": {"name": "f"}}]


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({}, "prompt"),
        ({"prompt": ""}, "prompt is empty"),
        ({"prompt": []}, "prompt is empty"),
        ({"prompt": 7}, "prompt must be"),
        ({"prompt": ["a", {"prompt": "b"}]}, "prompt must be"),
        ({"prompt": ["a", [-1]], "stream": True}, "prompts[1]"),
        ({"prompt": [True]}, "token ids"),
        ({"prompt": "a" * 2048}, "max_model_len"),
        ({"prompt": "\ud800"}, "JSON"),
        ({"prompt": "a", "temperature": float("nan")}, "JSON"),
        ({"prompt": "a", "temperature": -1}, "temperature"),
        ({"prompt": "a", "temperature": "1"}, "temperature"),
        ({"prompt": "a", "max_tokens": 0}, "max_tokens"),
        ({"prompt": "a", "max_tokens": 10**40}, "max_tokens"),
        ({"prompt": "a", "n": 0}, "n must be"),
        ({"prompt": ["a", "b"], "n": 4096}, "max_queue_size"),
        ({"prompt": ["a"] * 4097}, "prompt has more than 4,096 entries"),
        ({"prompt": [1] * 4097}, "max_model_len"),
        ({"prompt": "a", "logit_bias": dict.fromkeys(range(4097), "")}, "logit_bias has more"),
        (dict.fromkeys(range(4097), 1), "the body: it has more"),
        ({"messages": HELLO * 4097}, "messages has more"),
        ({"prompt": "a", "stop": [1]}, "stop"),
        ({"prompt": "a", "stop_token_ids": [257]}, "stop_token_ids"),
        ({"prompt": "a", "logit_bias": {"x": 1}}, "logit_bias"),
        ({"prompt": "a", "logprobs": 21}, "max_logprobs"),
        ({"prompt": "a", "best_of": 2}, "best_of is not supported"),
        ({"prompt": "a", "suffix": "b"}, "suffix is not supported"),
        ({"prompt": "a", "temprature": 1}, "temprature is not supported"),
        ({"prompt": "a", "stream_options": {"x": 1}}, "stream_options.x is not supported"),
        (b"[1]", "JSON object"),
        (b"\xff", "JSON"),
        (b"[" * 5000, "JSON"),
        ({"messages": []}, "messages"),
        ({"messages": ["hello"]}, "messages[0]"),
        ({"messages": [{"role": "user"}]}, "'content' of messages[0]"),
        ({"messages": [{"role": 7, "content": "a"}]}, "'role'"),
        ({"messages": [{"role": "usr", "content": "a"}]}, "'usr'"),
        ({"messages": [*HELLO, CALL]}, "leaves out the 'function_call'"),
        ({"messages": [IMAGE]}, "'image_url' is not supported"),
        ({"messages": HELLO, "echo": True}, "echo is not supported"),
        ({"messages": HELLO, "guided_regex": "a"}, "guided_regex is not supported"),
        ({"messages": HELLO, "n": 2, "best_of": 3}, "best_of is not supported"),
        ({"messages": HELLO, "max_tokens": 0}, "max_tokens must be at least 1, got 0"),
        ({"messages": HELLO, "tools": [{"type": "function"}]}, "tools[0] must have a name"),
        ({"messages": HELLO, "tools": [{"type": "web_search"}]}, "'web_search' is not supported"),
        ({"messages": HELLO, "tools": TOOLS * 2}, "another tool is named 'f'"),
        ({"messages": HELLO, "tools": TOOLS, "tool_choice": "any"}, "tool_choice must be"),
        ({"messages": HELLO, "tools": TOOLS, "tool_choice": {"type": "custom"}}, "tool_choice"),
        ({"prompt": "a", "tools": TOOLS}, "tools is not supported"),
        ({"messages": HELLO, "response_format": {"type": "xml"}}, "response_format"),
        ({"messages": HELLO, "top_logprobs": 1}, "top_logprobs"),
        ({"messages": HELLO, "max_completion_tokens": 0}, "max_completion_tokens"),
        ({"messages": HELLO, "chat_template": "a"}, "chat_template is not supported"),
        ({"messages": HELLO, "chat_template_kwargs": {"chat_template": "a"}}, "not supported"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_bad_input_gets_400_with_the_name(live, body, named):
    is_chat = isinstance(body, dict) and "messages" in body
    before = live.engine.stats()
    status, text = live.fetch("/v1/chat/completions" if is_chat else "/v1/completions", body)
    error = json.loads(text)["error"]
    assert (status, error["type"]) == (400, "invalid_request_error")
    assert error.keys() == {"message", "type", "param", "code"}
    assert named in error["message"]
    assert error["code"]
    assert live.engine.stats() == before


@pytest.mark.parametrize(
    ("body", "param", "code"),
    [
        ({"prompt": "a" * 2048}, "prompt", "context_length_exceeded"),
        ({"prompt": ["a", "a" * 100_000]}, "prompt", "context_length_exceeded"),
        ({"messages": HELLO * 200}, "messages", "context_length_exceeded"),
        ({"messages": HELLO * 4000}, "messages", "context_length_exceeded"),
        ({}, "prompt", "missing_required_parameter"),
        ({"prompt": [-1]}, "prompt", "invalid_value"),
        ({"prompt": "a", "top_p": "1"}, "top_p", "invalid_type"),
        ({"prompt": "a", "top_p": 2}, "top_p", "invalid_value"),
        ({"prompt": "a", "stop": [""]}, "stop", "invalid_value"),
        ({"prompt": "a", "min_tokens": 17}, "min_tokens", "invalid_value"),
        ({"prompt": "a", "n": 0}, "n", "invalid_value"),
        ({"prompt": ["a", "b"], "n": 4096}, "n", "invalid_value"),
        ({"prompt": ["a", "b"], "logit_bias": {257: 1}}, "logit_bias", "invalid_value"),
        ({"prompt": "a", "echo": True, "logprobs": 21}, "logprobs", "invalid_value"),
        ({"prompt": "a", "best_of": 2}, "best_of", "unsupported"),
        ({"messages": [IMAGE]}, "messages", "invalid_value"),
        ({"messages": HELLO, "tools": [7]}, "tools", "invalid_value"),
        ({"messages": HELLO, "tool_choice": "required"}, "tool_choice", "invalid_value"),
        (
            {"messages": HELLO, "logprobs": True, "top_logprobs": 21},
            "top_logprobs",
            "invalid_value",
        ),
        (
            {"messages": HELLO, "max_completion_tokens": 2**40},
            "max_completion_tokens",
            "invalid_value",
        ),
        (b"{", None, "invalid_json"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_an_error_has_the_field_at_fault_and_a_code(live, body, param, code):
    is_chat = isinstance(body, dict) and "messages" in body
    status, text = live.fetch("/v1/chat/completions" if is_chat else "/v1/completions", body)
    error = json.loads(text)["error"]
    assert (status, error["param"], error["code"]) == (400, param, code)


@pytest.mark.parametrize(
    ("call", "status"),
    [
        (["/v1/completions", {"prompt": "a", "model": "another"}], 404),
        (["/v1/models/an/other"], 404),
        (["/v1/embeddings", {"input": "a"}], 404),
        (["/v1/completions"], 405),
        (["/v1/completions", {"prompt": "a"}, {"Content-Type": "text/plain"}], 415),
    ],
)
def test_other_errors_have_the_same_shape(live, call, status):
    got, text = live.fetch(*call)
    assert (got, json.loads(text)["error"]["type"]) == (status, "invalid_request_error")
